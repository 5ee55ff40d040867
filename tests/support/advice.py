"""Follow the advice in a message, as a user would."""

import os
import re
import sys

from projects import run


def fix_in(output):
    """Return the last fix in an output, without the remark or the alternative in brackets."""
    return re.findall(r"(?m)^ *fix:? +(.+)$", output)[-1].partition("  (")[0]


def alternative_in(output):
    """Return the command that the last fix gives after "or:"."""
    return re.findall(r"(?m)^ *fix:? .*  \(or: (.+)\)$", output)[-1]


def type_in(commands, env, **arguments):
    """Run commands in a shell in which this Python's environment is active. Return the output."""
    path = f"{os.path.dirname(sys.executable)}{os.pathsep}{env['PATH']}"
    return run(["bash", "-ec", commands], env={**env, "PATH": path}, **arguments)
