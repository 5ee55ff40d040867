"""Run ninja, and end it if the build's own process dies: `guard.py SCRATCH NINJA ARGUMENT…`.

A process can't clean up after SIGKILL. So the build holds the other end of this script's standard
input, and the script takes the end of that input as the order to stop and clean up. A byte is the
order to stop only.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import threading


def main(scratch: str, *ninja_command: str) -> int:
    ninja = subprocess.Popen(ninja_command, stdin=subprocess.DEVNULL)
    abandoned = threading.Event()

    def watch() -> None:
        if not os.read(0, 1):
            abandoned.set()
        ninja.terminate()  # ninja passes this on to the process group of each step

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    status = ninja.wait()
    if status != 0:  # it may have died first, by writing to the pipe that the build left
        watcher.join(0.05)
    if abandoned.is_set():
        shutil.rmtree(scratch, ignore_errors=True)
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
