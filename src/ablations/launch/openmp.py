"""How torch's threads wait for one another. OpenMP reads this once, when torch is imported."""

import os
import sys

BRIEF_SPINNING = {"GOMP_SPINCOUNT": "1000", "KMP_BLOCKTIME": "1"}
"""The first is for GNU's runtime, and the second, in milliseconds, for LLVM's and Intel's.

By default a thread spins for milliseconds after each operation. Beside a busy process it thereby
holds the core that the thread it waits for needs, and a step can take fifty times as long. With no
spinning at all, a step on an idle machine takes a sixth longer.
"""


def limit_spinning() -> None:
    """Have waiting threads soon sleep, unless it is too late or the user has chosen otherwise."""
    if "torch" not in sys.modules and not os.environ.get("OMP_WAIT_POLICY"):
        for name, value in BRIEF_SPINNING.items():
            os.environ.setdefault(name, value)
