"""Run one step. ninja starts this file as a script: `worker.py NUMBER`, in the graph's folder."""

from __future__ import annotations

import gc
import os
import pickle
import sys
import time
import traceback
from pathlib import Path

DONE = "step done: "
STARTED = "started"  # a file of step numbers: ninja holds back what a running step prints


def main(number: str) -> int:
    gc.disable()  # a step is short, and makes many small objects that all stay alive
    sys.path.append(str(Path(__file__).parents[2]))
    from cuda_build_ext._steps.step import CommandRunner, StepFailedError

    with open(STARTED, "a") as started:
        started.write(f"{number}\n")
    root, variables = pickle.loads(Path("context").read_bytes())
    runner = CommandRunner(root, variables)
    action = pickle.loads(Path(f"{number}.step").read_bytes())
    folder = os.getcwd()
    os.chdir(root)
    runner.result.started = time.monotonic()
    try:
        action(runner)
    except StepFailedError:
        pass
    except OSError as error:
        runner.failure(str(error))
    except Exception:
        runner.failure(traceback.format_exc())
        runner.result.retry_without_fast_path = True
    runner.result.seconds = time.monotonic() - runner.result.started
    Path(folder, f"{number}.result").write_bytes(pickle.dumps(runner.result))
    print(f"{DONE}{number}", flush=True)
    return 1 if runner.result.status else 0


if __name__ == "__main__":
    os._exit(main(sys.argv[1]))  # freeing every object first would only take time
