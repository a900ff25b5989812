"""One W&B agent: `python -m ablations.sweeps.agent ENTITY/PROJECT/SWEEP`.

When stdin closes, as it does however the coordinator ends, the agent's run saves itself.
"""

import os
import signal
import sys
import threading
from contextlib import suppress

import psutil

from ablations.tracking import remote


def trials_of(pid: int) -> list[psutil.Process]:
    """The agent's other children are W&B's helpers."""
    found = []
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children():
            with suppress(psutil.Error):
                found += [child] * ("trial" in child.cmdline())
    return found


def _end_with_the_coordinator() -> None:
    os.read(sys.stdin.fileno(), 1)
    for trial in trials_of(os.getpid()):
        with suppress(psutil.Error):
            trial.send_signal(signal.SIGINT)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_coordinator, daemon=True).start()
    remote.run_agent(sys.argv[1])
