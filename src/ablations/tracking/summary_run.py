"""The process that logs a sweep's summary and saves its workspace; see `summary`."""

import json
import logging
import logging.handlers
import os
import sys
from pathlib import Path
from typing import Any

import wandb

from ablations.errors import UserError, require
from ablations.store.files import write_json
from ablations.tracking import service
from ablations.tracking.summary import Content, Request, read_state, state_path

_WORKSPACE_SECONDS = 6

log = logging.getLogger("ablations")


def main() -> None:
    request = Request.model_validate_json(sys.stdin.buffer.read())
    log.addHandler(said := logging.handlers.BufferingHandler(100))

    def note(**facts: Any) -> None:
        facts["warnings"] = tuple(record.getMessage() for record in said.buffer)
        write_json(state_path(request.runs), read_state(request.runs).model_copy(update=facts))

    note()
    logged_in, run = service.is_logged_in(), None
    if request.summary:
        run = _start(request.runs, request.content)
    if run:
        url = None if run.offline else run.url
        is_logged = _log(run, request.content)
    if request.workspace_for and not logged_in:
        note(workspace_for=request.workspace_for)
    elif request.workspace_for and (not run.offline if run else service.is_reachable()):
        try:
            note(workspace_for=request.workspace_for, workspace_url=_save_workspace(request, run))
        except UserError as error:
            log.warning("%s", error)
            note(workspace_for=request.workspace_for)
        except Exception as error:
            log.warning("W&B did not save the workspace; the next sweep tries again: %r", error)
    if run and service.finish_run(run) and is_logged:
        note(summaries=(*read_state(request.runs).summaries, request.summary), summary_url=url)
    elif run:
        log.warning("W&B did not get the whole summary; repeat the command to send it again")
    note()


def _start(runs: Path, content: Content) -> wandb.Run | None:
    return service.start_run(
        runs,
        name=f"summary: {' '.join(content.sweeps)}"[:128],
        group=f"{content.study}: summaries"[:128],
        job_type="summary",
        tags=[tag[:64] for tag in (content.study, *content.sweeps, "summary")],
        config={"study": content.study, "sweeps": content.sweeps, "data": content.data},
    )


def _log(run: wandb.Run, content: Content) -> bool:
    """Return whether the client took the tables and plots, for which it asks the server."""
    values: dict[str, Any] = {}
    for name, text in content.tables.items():
        table = json.loads(text)
        values[name] = wandb.Table(table["columns"], table["data"], allow_mixed_types=True)
    for path, caption in content.plots.items():
        values[f"plots/{Path(path).stem}"] = wandb.Image(path, caption=caption)
    with service.never_failing():
        service.while_answering(run, lambda: run.log(values))
        return True
    return False


def _save_workspace(request: Request, run: wandb.Run | None) -> str:
    require("wandb_workspaces", "wandb-workspaces", "a saved W&B workspace")
    from ablations.tracking import workspace

    def save() -> str:
        entity = run.entity if run else os.environ.get("WANDB_ENTITY") or wandb.Api().default_entity
        view = workspace.build(str(entity), service.project(), request.content)
        return workspace.save(view, read_state(request.runs).workspace_url)

    return service.within(_WORKSPACE_SECONDS, save)


if __name__ == "__main__":
    main()
