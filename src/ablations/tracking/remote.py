"""Sweeps and records that are kept on W&B's server."""

import logging
import os
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import wandb
import yaml

from ablations.errors import UserError
from ablations.store import archives
from ablations.store.files import Damaged
from ablations.store.records import Study
from ablations.tracking import service
from ablations.tracking.service import ARCHIVE

_PATIENCE_SECONDS = 10

log = logging.getLogger(__name__)


def require_login(purpose: str) -> None:
    """Raise UserError unless W&B takes the user's login, or TimeoutError if it does not answer."""
    if not service.is_logged_in():
        raise UserError(f"{purpose} needs W&B online; run `wandb login`, and unset WANDB_MODE")
    service.connect()


def create_sweep(content: dict[str, Any]) -> str:
    """Return the new sweep's entity/project/id, or raise TimeoutError if W&B does not answer."""

    def create() -> str:
        project = content.get("project") or service.project()
        sweep_id = wandb.sweep(content, content.get("entity"), project)
        parts = os.environ.get("WANDB_ENTITY"), os.environ.get("WANDB_PROJECT", project), sweep_id
        return "/".join(filter(None, parts))

    try:
        with redirect_stdout(sys.stderr):  # it prints the link
            return service.within(_PATIENCE_SECONDS, create)
    except wandb.errors.Error as error:
        response = getattr(error.__cause__, "response", None)
        is_forbidden = response and response.http_status in (401, 403, 404)
        advice = f"; {service.OTHER_PROJECT}" if is_forbidden else ""
        raise UserError(f"W&B refused the sweep: {error}{advice}") from None


def run_agent(path: str) -> None:
    wandb.agent(path)


def agents_sweep() -> str | None:
    """Return the file of the sweep whose agent started this process, if W&B tells."""

    def fetch() -> str:
        entity = [os.environ["WANDB_ENTITY"]] if os.environ.get("WANDB_ENTITY") else []
        path = "/".join([*entity, service.project(), os.environ["WANDB_SWEEP_ID"]])
        # W&B reads 1e-4 as text, and this writes it back as it was.
        return yaml.safe_dump(wandb.Api().sweep(path).config)

    with service.never_failing():
        if service.is_logged_in() and service.is_reachable():
            return service.within(_PATIENCE_SECONDS / 2, fetch)
    return None


def pull(project: str, only: str | None) -> Counter[str]:
    """Fetch the records that are missing here. Return the number of new ones for each study."""
    try:
        require_login("pull")
    except TimeoutError as error:
        raise UserError(f"{error}; check the connection and pull again") from None
    new: Counter[str] = Counter()
    try:
        filters = {"config.study": only} if only else {}
        for run in wandb.Api(timeout=_PATIENCE_SECONDS).runs(project, filters, lazy=False):
            name, run_id = run.config.get("study"), run.config.get("run_id")
            if isinstance(name, str) and run_id and only in (None, name):
                study = Study(name)
                # A replay has no new record, but may put an old one in another sweep.
                is_news = run.job_type == "replay" or not study.record(str(run_id))
                new[name] += _fetch(run, study) if is_news else 0
    except (wandb.errors.Error, ValueError) as error:
        advice = "name it as ENTITY/PROJECT, and pull again"
        raise UserError(f'cannot read the W&B project "{project}": {error}; {advice}') from None
    return new


def _fetch(run: Any, study: Study) -> int:
    for file in run.files([ARCHIVE]):
        if not file.size:  # the run is still going, or was killed
            continue
        with tempfile.TemporaryDirectory() as folder:
            file.download(folder).close()
            archive = Path(folder, ARCHIVE).read_bytes()
        try:
            return archives.unpack(archive, study, f"{ARCHIVE} of the W&B run {run.id}")
        except Damaged as error:
            log.warning("%s", error)
    return 0
