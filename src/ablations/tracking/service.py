"""Reaching W&B, without ever prompting, failing or waiting long."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import wandb

from ablations.errors import UserError

ARCHIVE = "results.zip"
"""`pull` restores a record from this file of its W&B run."""
OTHER_PROJECT = "set WANDB_ENTITY and WANDB_PROJECT to a project that you may write to"

_PING_SECONDS, _START_SECONDS = 4, 5
_UPLOAD_SECONDS = 60
"""Uploads may take this long, as long as the server answers."""
_PING_EVERY_SECONDS, _SILENCE_SECONDS = 2, 6
"""During an upload, a server that is silent for this long is taken to be gone."""
_DELETED = "previously created and deleted"

T = TypeVar("T")

log = logging.getLogger(__name__)


def project() -> str:
    return os.environ.get("WANDB_PROJECT", "ablations")


def is_logged_in() -> bool:
    """Return whether W&B has credentials and is allowed to go online."""
    # This is the client's own lookup. `wandb.login` would also wait for the server.
    from wandb.sdk.lib.wbauth import authenticate_session

    settings = wandb.setup().settings
    if settings.mode in ("offline", "dryrun", "disabled"):
        return False
    try:
        found = authenticate_session(
            host=settings.base_url, source="ablations", prompt=False, update_session=False
        )
    except wandb.errors.AuthenticationError:
        return True  # they are malformed, and `connect` says how
    return found is not None


def connect(seconds: int = _PING_SECONDS) -> None:
    """Have the client try its login, with its own proxy and certificate settings.

    It raises UserError if the login is refused, and TimeoutError if W&B does not answer.
    """
    try:
        api = wandb.Api(timeout=seconds)  # this verifies a key, but not an identity token
        if not api.api_key:
            _ = api.default_entity
    except Exception as error:
        cause = error.__cause__ or error
        response = getattr(cause, "response", None)
        is_malformed = isinstance(cause, wandb.errors.AuthenticationError)
        if is_malformed or (response and response.http_status in (401, 403)):
            raise UserError(
                f"W&B refused the login ({cause}); run `wandb login --relogin`, or correct "
                "WANDB_API_KEY if it is set"
            ) from None
        raise TimeoutError("W&B does not answer" + (f" ({cause})" if response else "")) from None


def is_reachable(seconds: int = _PING_SECONDS) -> bool:
    with suppress(TimeoutError, UserError):
        connect(seconds)
        return True
    return False


def start_run(
    folder: Path, new_id: Callable[[], str] | None = None, **arguments: Any
) -> wandb.Run | None:
    """Start a run: online if the user is logged in and W&B takes it, otherwise offline.

    If the run with the given `id` was deleted from the server, `new_id` supplies another.
    """
    if os.environ.get("WANDB_MODE") == "disabled":
        return None
    settings = wandb.Settings(
        init_timeout=_START_SECONDS,
        finish_timeout=_UPLOAD_SECONDS,
        finish_timeout_raises=True,
        console="off",
        disable_git=True,
        x_save_requirements=False,
    )
    arguments = {"project": project(), "dir": folder, "settings": settings, **arguments}
    with never_failing():
        try:
            if is_logged_in():
                connect()
                try:
                    return wandb.init(**arguments)
                except wandb.errors.CommError as error:
                    if not (new_id and _DELETED in str(error)):
                        raise
                    arguments["id"] = new_id()
                    return wandb.init(**arguments)
        except Exception as error:
            log.warning("runs are logged offline, as %s", _reason(error))
            _end_helpers(0.5)  # they hold on to the id of a run that failed to start
        return wandb.init(**arguments, mode="offline")
    return None


def _reason(error: Exception) -> str:
    """Say why a run could not start online."""
    said = str(error).partition("\n")[0]
    if isinstance(error, UserError | TimeoutError):
        return said or "W&B does not answer"
    if not isinstance(error, wandb.errors.CommError):
        return f"W&B's client failed ({said})"
    if "timed out" in said.lower():
        return f"W&B does not answer ({said})"
    return f"W&B refused a run in {_destination()} ({said}); {OTHER_PROJECT}"


def _destination() -> str:
    path = "/".join(filter(None, (os.environ.get("WANDB_ENTITY"), project())))
    return f'the project "{path}"'


def finish_run(run: wandb.Run, exit_code: int = 0) -> bool:
    """End the run, and W&B's helper processes. Return whether the whole run was delivered."""
    is_delivered = False
    with never_failing(), suppress(TimeoutError):
        while_answering(run, lambda: run.finish(exit_code=exit_code))
        is_delivered = True
    _end_helpers(_START_SECONDS if is_delivered else 0.5)  # or the exit would wait for them
    return is_delivered


def _end_helpers(seconds: float) -> None:
    with never_failing(), suppress(TimeoutError):
        within(seconds, wandb.teardown)


def while_answering(run: wandb.Run, upload: Callable[[], T]) -> T:
    """Wait for a slow server, but not for one that has gone. Raise TimeoutError on giving up."""
    is_offline, deadline = run.offline, time.monotonic() + _UPLOAD_SECONDS + _PING_EVERY_SECONDS
    future = _in_background(upload)
    while not wait([future], _PING_EVERY_SECONDS).done:
        if time.monotonic() > deadline or not (is_offline or is_reachable(_SILENCE_SECONDS)):
            break
    return future.result(0)


def within(seconds: float, work: Callable[[], T]) -> T:
    """Run `work`. If it takes longer, raise TimeoutError and leave it to end with the process."""
    return _in_background(work).result(seconds)


def _in_background(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def attempt() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    return future


@contextmanager
def never_failing() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("W&B failed, and the work goes on: %s", str(error) or "it did not answer")
