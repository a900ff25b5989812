"""The process behind one slot: `python -m ablations.training.worker ACCELERATOR THREADS`.

It imports the libraries once. For each job, a line of JSON on stdin, it forks a fresh process and
answers with that one's exit code. When stdin closes, it stops the run and ends too.
"""

import gc
import logging
import multiprocessing
import os
import sys
from importlib import import_module
from multiprocessing.connection import wait
from typing import cast

from filelock import Timeout

from ablations.training.job import Accelerator, Job

STOP_SECONDS = 6
TAKEN = os.EX_TEMPFAIL
"""The exit code for a job whose weights another command is at work on."""


def serve(accelerator: Accelerator, threads: int) -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # Imports leave no garbage, so looking for it only costs a second. Frozen, their objects are
    # not touched, and so not copied, in each fork.
    gc.disable()
    for module in ("ablations.training.run", "torch._dynamo"):  # every optimiser imports the second
        import_module(module)
    gc.freeze()
    gc.enable()
    # macOS's system libraries do not survive a fork.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    for line in sys.stdin:
        arguments = Job.model_validate_json(line), accelerator, threads
        process = context.Process(target=_run_with_log, args=arguments)  # type: ignore[attr-defined]
        process.start()
        if sys.stdin.fileno() in wait([sys.stdin.fileno(), process.sentinel]):
            process.terminate()  # on which a run that is training saves itself
            process.join(STOP_SECONDS)
            process.kill()
            return
        process.join()
        print(process.exitcode, file=answers)


def _run_with_log(job: Job, accelerator: Accelerator, threads: int) -> None:
    from ablations.training.run import run

    job.folder.mkdir(parents=True, exist_ok=True)
    with job.log.open("ab") as log, open(os.devnull) as nothing:  # noqa: PTH123
        for stream, number in ((nothing, 0), (log, 1), (log, 2)):
            os.dup2(stream.fileno(), number)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("ablations").setLevel(logging.INFO)
    try:
        run(job, accelerator, threads)
    except Timeout:
        sys.exit(TAKEN)


if __name__ == "__main__":
    serve(cast(Accelerator, sys.argv[1]), int(sys.argv[2]))
    os._exit(0)  # nothing is left to clean up, and unloading torch takes a second
