"""The process behind one slot of this machine: `python -m ablations.training.worker SLOT`.

It imports the libraries once. For each job, a line of JSON on stdin, it forks fresh processes and
answers with a line that says how they ended. An empty line stops the run. So does the end of
stdin, and then the worker ends too.
"""

import os
import sys
import tempfile
from contextlib import closing, suppress

from ablations.store.jobs import Job
from ablations.training.crew import Crew, import_libraries
from ablations.training.placement import Rank, Slot

STOP_SECONDS = 6


def serve(slot: Slot) -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    import_libraries()
    orders = os.fdopen(sys.stdin.fileno(), "rb", buffering=0)  # a buffer would hide a stop
    for line in orders:
        if not line.strip():
            continue  # for a run that has ended by itself
        with tempfile.TemporaryDirectory() as folder:
            first = Rank(devices=slot.devices, meeting=f"{folder}/meeting")
            with closing(Crew(Job.model_validate_json(line), slot, first)) as crew:
                while not (ending := crew.ending()):
                    if orders.fileno() in crew.wait(None, orders.fileno()):
                        crew.stop(STOP_SECONDS)
                        ending = "it was told to stop"
                        break
        print(ending, file=answers)


if __name__ == "__main__":
    with suppress(BrokenPipeError):  # the coordinator was killed
        serve(Slot.model_validate_json(sys.argv[1]))
    os._exit(0)  # nothing is left to clean up, and unloading torch takes a second
