"""A sweep's summary in W&B, logged once.

The work is done by `summary_run`, in a process of its own: that can be ended if W&B hangs, leaves
alone a W&B run that the caller has open, and spares a repeated command the import of wandb.
"""

import logging
import os
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from ablations.config.identity import digest
from ablations.store.files import Damaged, Stored, read_json

_PATIENCE_SECONDS = 150
"""This is a backstop: each step that needs the server gives up well before."""

log = logging.getLogger(__name__)


class Content(BaseModel):
    study: str
    sweeps: list[str]
    data: str
    tables: dict[str, str]
    """The tables are kept by name, as pandas' JSON in the `split` form."""
    plots: dict[str, str]
    """This maps each plot's file to its caption."""
    factors: dict[str, bool]
    """This says, for each dotted key that varies, whether it is a number."""


class Logged(Stored):
    """`runs/<study>/wandb/summary.json`: what W&B has been given."""

    summaries: tuple[str, ...] = ()
    """Each summary is known by a hash of its content."""
    summary_url: str | None = None
    workspace_url: str | None = None
    workspace_for: str = ""
    """This hashes the factors and the login for which the workspace was last brought up to date."""
    warnings: tuple[str, ...] = ()
    """These are from the last attempt."""

    def links(self) -> dict[str, str]:
        links = {"W&B workspace": self.workspace_url, "W&B summary": self.summary_url}
        return {name: address for name, address in links.items() if address}


class Request(BaseModel):
    runs: Path
    content: Content
    summary: str | None
    workspace_for: str | None
    """These two hashes are to be noted in `Logged`. One is None if its part is done."""


def log_once(runs: Path, content: Content) -> Logged:
    """Log the summary and save the workspace, unless they stand already. This never fails."""
    if os.environ.get("WANDB_MODE") == "disabled":
        return Logged()
    try:
        state_path(runs).parent.mkdir(parents=True, exist_ok=True)
        with FileLock(state_path(runs).with_suffix(".lock")):  # another command may end with us
            before = read_state(runs)
            summary = digest([content.sweeps, content.tables])
            workspace_for = digest([content.factors, _login()])
            request = Request(
                runs=runs,
                content=content,
                summary=None if summary in before.summaries else summary,
                workspace_for=None if workspace_for == before.workspace_for else workspace_for,
            )
            if not (request.summary or request.workspace_for):
                return before
            _carry_out(request)
            after = read_state(runs)
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("the summary for W&B failed, and the results stand: %s", error)
        return Logged()
    for warning in after.warnings:
        log.warning("%s", warning)
    return after


def links(runs: Path) -> dict[str, str]:
    return read_state(runs).links()


def state_path(runs: Path) -> Path:
    return runs / "wandb" / "summary.json"


def read_state(runs: Path) -> Logged:
    with suppress(FileNotFoundError, Damaged):
        return read_json(state_path(runs), Logged)
    return Logged()


def _login() -> list[object]:
    """Return what changes when the user logs in, moves to another project or installs the extra."""
    netrc = Path(os.environ.get("NETRC", "~/.netrc")).expanduser()
    return [
        *(os.environ.get(f"WANDB_{name}") for name in ("MODE", "BASE_URL", "ENTITY", "PROJECT")),
        "WANDB_API_KEY" in os.environ,
        netrc.exists() and netrc.stat().st_mtime_ns,
        find_spec("wandb_workspaces") is not None,
    ]


def _carry_out(request: Request) -> None:
    # These would make the summary a part of the caller's run, sweep or service.
    theirs = ("WANDB_SERVICE", "WANDB_RUN_ID", "WANDB_RESUME", "WANDB_SWEEP")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    journal = state_path(request.runs).with_suffix(".log")
    with (
        journal.open("wb") as file,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "ablations.tracking.summary_run"],
            stdin=subprocess.PIPE,
            stdout=file,
            stderr=file,
            env=environment,
            start_new_session=True,
        ) as process,
    ):
        try:
            process.communicate(request.model_dump_json().encode(), _PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            raise subprocess.SubprocessError(f"it took too long; see {journal}") from None
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        raise subprocess.SubprocessError(f"see {journal}")
