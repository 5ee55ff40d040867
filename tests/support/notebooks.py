"""Run cells in a real Jupyter kernel, which listens on 127.0.0.1."""

import json
import sys

from projects import run

# The client runs in a process of its own, so that only `variables` need to lead to Jupyter.
_CLIENT = """
import json, sys
from jupyter_client.manager import start_new_kernel

manager, client = start_new_kernel(startup_timeout=300)
outputs = []
try:
    for cell in json.loads(sys.argv[1]):
        texts = []
        keep = lambda message: texts.append(message["content"].get("text", ""))
        reply = client.execute_interactive(cell, output_hook=keep, timeout=900)["content"]
        assert reply["status"] == "ok", "\\n".join([*texts, *reply["traceback"]])
        outputs.append("".join(texts))
finally:
    client.stop_channels()
    manager.shutdown_kernel(now=True)
with open("outputs.json", "w") as file:
    json.dump(outputs, file)
"""


def run_cells(cells, directory, variables):
    """Run these cells in turn, assert that none fails, and return what each printed."""
    own = {name: str(directory / name) for name in ("JUPYTER_DATA_DIR", "IPYTHONDIR")}
    argv = [sys.executable, "-c", _CLIENT, json.dumps(cells)]
    run(argv, cwd=directory, env={**variables, **own})
    return json.loads((directory / "outputs.json").read_text())
