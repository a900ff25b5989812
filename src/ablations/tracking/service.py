"""Reaching W&B, without ever prompting, failing or waiting long."""

import logging
import netrc
import os
import shlex
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import wandb

ARCHIVE = "results.zip"
"""`pull` restores a record from this file of its W&B run."""

_PING_SECONDS, _START_SECONDS, _FINISH_SECONDS = 2, 5, 6

T = TypeVar("T")

log = logging.getLogger(__name__)


def project() -> str:
    return os.environ.get("WANDB_PROJECT", "ablations")


def is_logged_in() -> bool:
    """Return whether W&B has credentials and is allowed to go online."""
    settings = wandb.setup().settings
    if settings.mode in ("offline", "dryrun", "disabled"):
        return False
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    with suppress(OSError, netrc.NetrcParseError):
        logins = netrc.netrc(Path(os.environ.get("NETRC", "~/.netrc")).expanduser())
        return bool(logins.authenticators(urllib.parse.urlsplit(settings.base_url).netloc))
    return False


def is_reachable() -> bool:
    """Return whether the server is there. W&B's own client would go on trying for 90 seconds."""
    url = f"{wandb.setup().settings.base_url}/graphql"

    def ping() -> bool:
        try:
            urllib.request.urlopen(url, timeout=_PING_SECONDS).close()
        except urllib.error.HTTPError as error:
            return error.code not in (502, 503, 504)
        return True

    try:
        return within(_PING_SECONDS, ping)
    except Exception:
        return False


def start_run(folder: Path, **arguments: Any) -> wandb.Run | None:
    """Start a run: online if the user is logged in and W&B answers, otherwise offline."""
    if os.environ.get("WANDB_MODE") == "disabled":
        return None
    settings = wandb.Settings(
        init_timeout=_START_SECONDS,
        finish_timeout=_FINISH_SECONDS - 1,
        console="off",
        disable_git=True,
        x_save_requirements=False,
    )
    arguments = {"project": project(), "dir": folder, "settings": settings, **arguments}
    with never_failing():
        if is_logged_in():
            with suppress(wandb.errors.Error):
                if is_reachable():
                    return wandb.init(**arguments)
            log.warning("W&B does not answer, so runs are logged offline")
        return wandb.init(**arguments, mode="offline")
    return None


def finish_run(run: wandb.Run, exit_code: int = 0) -> None:
    """End the run, and W&B's helper processes."""
    folder, online, start = Path(run.dir).parent, not run.offline, time.monotonic()

    def finish() -> None:
        run.finish(exit_code=exit_code)
        wandb.teardown()

    with never_failing(), suppress(TimeoutError):
        within(_FINISH_SECONDS if online else 60, finish)
    if online and time.monotonic() - start > _FINISH_SECONDS - 1:
        command = shlex.join(["wandb", "sync", os.path.relpath(folder)])
        log.warning("W&B may lack the end of a run. To upload it: %s", command)


def within(seconds: float, work: Callable[[], T]) -> T:
    """Run `work`. If it takes longer, raise TimeoutError and leave it to end with the process."""
    future: Future[T] = Future()

    def attempt() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    return future.result(seconds)


@contextmanager
def never_failing() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("W&B failed, and the work goes on: %s", str(error) or "it did not answer")
