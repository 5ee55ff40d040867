"""The command line's arguments and help. No test here runs a compiler or an installer."""

import argparse
import os

import pytest

from cuda_build_ext import SettingError
from cuda_build_ext._cli import main
from cuda_build_ext._cli.commands import build_settings
from cuda_build_ext._cli.parser import make_parser, parse_arguments

(SUBPARSERS,) = (
    action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction)
)
COMMANDS = SUBPARSERS.choices


def exit_status(argv):
    with pytest.raises(SystemExit) as raised:
        main(argv)
    return raised.value.code


def test_the_bare_command_lists_the_commands(capsys):
    assert exit_status([]) == 2
    first_words = {line.split()[0] for line in capsys.readouterr().err.splitlines() if line}
    assert set(COMMANDS) <= first_words


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_describes_the_command_and_each_argument(name, capsys):
    assert exit_status([name, "--help"]) == 0
    printed = "".join(capsys.readouterr().out.split())
    parser = COMMANDS[name]
    for text in (parser.description, *(action.help for action in parser._actions)):
        assert text and "".join(text.split()) in printed


@pytest.mark.parametrize(
    ("line", "arch", "for_the_installer"),
    [
        ("a b", None, "a b"),
        ("--arch 9.0 -e . -r list.txt", "9.0", "-e . -r list.txt"),
        ("-U a --arch=native --no-deps", "native", "-U a --no-deps"),
        ("-Clineinfo=true --target site a", None, "-Clineinfo=true --target site a"),
        ("--a cp311 a", None, "--a cp311 a"),  # not an abbreviation of --arch
    ],
)
def test_install_takes_arch_and_passes_the_rest_on_in_order(line, arch, for_the_installer):
    arguments = parse_arguments(["install", *line.split()])
    assert (arguments.arch, arguments.installer_arguments) == (arch, for_the_installer.split())


@pytest.mark.parametrize(
    ("line", "arch", "command"),
    [
        ("-- python train.py", None, "python train.py"),
        ("python train.py --help", None, "python train.py --help"),
        ("--arch 8.6 -- echo --arch 9.0 --", "8.6", "echo --arch 9.0 --"),
    ],
)
def test_run_leaves_the_commands_own_arguments_alone(line, arch, command):
    arguments = parse_arguments(["run", *line.split()])
    assert (arguments.arch, arguments.command) == (arch, command.split())


def test_the_options_of_build_become_settings():
    line = "build -C debug=false -C cache-dir=a=b --debug --ptx a.cu b.cu --ptx c.cu"
    sources = os.pathsep.join(os.path.abspath(name) for name in ("a.cu", "b.cu", "c.cu"))
    settings = build_settings(parse_arguments(line.split()))
    assert settings == {"debug": "true", "cache-dir": "a=b", "ptx": sources}


def test_the_jobs_of_build_follow_its_other_arguments_for_setuptools():
    arguments = parse_arguments(["build", "-j3", "-C--build-option=--force"])
    assert build_settings(arguments) == {"--build-option": "--force -j 3"}


def test_a_setting_needs_a_value():
    with pytest.raises(SettingError) as raised:
        build_settings(parse_arguments(["build", "-C", "debug"]))
    assert raised.value.fix == "write -C debug=true"


@pytest.mark.parametrize(
    "line",
    ["banana", "doctor --jsno", "inspect", "merge a.whl", "cache wipe", "init --vendor --from x"],
)
def test_a_usage_error_has_status_2(line):
    assert exit_status(line.split()) == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("install", "install needs a requirement"),
        ("run", "run needs a command"),
        ("run --", "run needs a command"),
        ("run --arch banana true", "'banana' is not a GPU architecture"),
        ("cache --size 1G", "--size goes with prune"),
        ("build no-such-directory", "has no pyproject.toml or setup.py"),
    ],
)
def test_a_bad_argument_gets_a_message_and_status_1(line, message, capsys):
    assert main(line.split()) == 1
    assert message in capsys.readouterr().err
