"""`make gpu-check [ARGS="PART..."]`: figures on stdout and in one file, progress on stderr."""

import argparse
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TextIO

from ablations import UserError
from ablations.launch import ranks

# Some versions of torch start CUDA as their modules are imported, and then no part could fork.
os.environ |= ranks.FORKING_ENVIRONMENT

from benchmarks import gpu
from benchmarks.measuring import show

Part = Callable[[gpu.Size], None]

PARTS: dict[str, Part] = {
    "tests": gpu.tests,
    "eager": gpu.eager,
    "compiled": gpu.compiled,
    "profile": gpu.profile,
    "sharing": gpu.sharing,
}
MOST_SECONDS = 470
"""With this process's imports, a part then takes eight minutes at most."""


def main() -> None:
    parser = argparse.ArgumentParser("make gpu-check ARGS=", description="A first hour on a GPU.")
    parser.add_argument("parts", nargs="*", help=f"{', '.join(PARTS)}; default: all")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("runs/gpu-check.txt"),
        help="the file that the figures are added to",
    )
    parser.add_argument("--rehearse", action="store_true", help="run small, on the CPU")
    arguments = parser.parse_args()
    if not set(arguments.parts) <= PARTS.keys():
        parser.error(f"give parts out of: {', '.join(PARTS)}")
    size = gpu.REHEARSAL if arguments.rehearse else gpu.FULL
    if os.environ.get("WANDB_MODE") != "disabled":
        os.environ["WANDB_MODE"] = "offline"
    try:
        machine = gpu.forked(gpu.describe_machine, size)
    except UserError as error:
        cause = str(error).partition(": ")[2].partition("; use --accelerator")[0]
        parser.exit(2, f"error: {cause}; to try the check on the CPU, add ARGS=--rehearse\n")
    try:
        arguments.output.parent.mkdir(parents=True, exist_ok=True)
        file = arguments.output.open("a", encoding="utf-8")
    except OSError as error:
        parser.exit(2, f"error: {arguments.output}: {error.strerror}; name another with --output\n")
    with file, redirect_stdout(_Tee(sys.stdout, file)):
        kind = "rehearsal" if arguments.rehearse else "check"
        show(f"== {kind} of {datetime.now(UTC):%Y-%m-%d %H:%M} UTC", machine)
        failed = [
            name for name in arguments.parts or PARTS if not run_part(name, PARTS[name], size)
        ]
    print(f"The figures are in {arguments.output}", file=sys.stderr)
    if failed:
        sys.exit(f"error: these parts failed: {', '.join(failed)}")


def run_part(name: str, part: Part, size: gpu.Size, seconds: float = MOST_SECONDS) -> bool:
    """Run the part in a process of its own, and return whether it succeeded in time."""
    print(f"-- {name}", flush=True)
    process = multiprocessing.get_context("fork").Process(target=_report_errors, args=(part, size))
    start = time.monotonic()
    process.start()
    try:
        process.join(seconds)
    finally:
        if (status := process.exitcode) is None:
            ranks.kill_tree(process.pid)
            process.join()
    if status is None:
        outcome = "FAILED: it ran out of time"
    else:
        outcome = f"FAILED with status {status}" if status else "done"
    show(f"-- {name}, after {time.monotonic() - start:.0f} s", outcome)
    return status == 0


def _report_errors(part: Part, size: gpu.Size) -> None:
    """Put the whole traceback among the figures, as the machine may be gone when they are read."""
    try:
        part(size)
    except Exception:
        traceback.print_exc(file=sys.stdout)
        sys.exit(1)


class _Tee:
    """A stream that also writes to a file, at once."""

    def __init__(self, stream: TextIO, file: TextIO) -> None:
        self._stream, self._file = stream, file

    def write(self, text: str) -> int:
        self._file.write(text)
        self._file.flush()
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


if __name__ == "__main__":
    main()
