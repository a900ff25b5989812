"""A study's saved view in W&B. It uses only `resolved` settings: an agent's own may hold `x1/4`."""

import re
from contextlib import suppress
from typing import Any

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as views

from ablations.tracking.summary import Content

_BLEU = "dev/bleu"
_CURVES = {"dev/ppl": "Dev perplexity", "train/loss": "Training loss", "train/lr": "Learning rate"}


def build(entity: str, project: str, content: Content) -> Any:
    """Runs are grouped by variant, so a line or a bar is a mean over seeds.

    A replay repeats a seed, and a summary is no run, so neither is shown.
    """
    sections = {
        "Overview": _overview(content),
        "BLEU by factor": [_by_factor(*factor) for factor in content.factors.items()],
        "Curves over seeds": [
            panels.LinePlot(title=title, y=[key], log_y=key == "dev/ppl", **_over("variant"))
            for key, title in _CURVES.items()
        ],
    }
    # The library rewrites operators even inside quotes, so the name is spelt in escapes.
    study = "".join(c if c.isalnum() else f"\\U{ord(c):08x}" for c in content.study)
    return views.Workspace(
        entity=entity,
        project=project,
        name=re.sub(r"[^\w .:-]", "_", f"ablations: {content.study}"),  # symbols are refused
        sections=[
            views.Section(name=name, panels=some, is_open=True)
            for name, some in sections.items()
            if some
        ],
        settings=views.WorkspaceSettings(max_runs=100),
        runset_settings=views.RunsetSettings(
            filters=f"Config('study') == '{study}' and Metric('JobType') == 'train'",
            groupby=[views.Config("variant")],
        ),
    )


def save(view: Any, earlier_url: str | None) -> str:
    """Save the view and return its link. The study's earlier view, if any, keeps its place."""
    if earlier_url:
        with suppress(Exception):  # it was deleted, or belongs to another server
            earlier = views.Workspace.from_url(earlier_url)
            if (earlier.entity, earlier.project) == (view.entity, view.project):
                earlier.sections, earlier.runset_settings = view.sections, view.runset_settings
                view = earlier
    return view.save().url


def _overview(content: Content) -> list[Any]:
    column = panels.ParallelCoordinatesPlotColumn
    settings = [column(_setting(key), key.rpartition(".")[2]) for key in content.factors]
    scores = [column(panels.SummaryMetric(key)) for key in ("dev/ppl", _BLEU)]
    return [
        panels.ParallelCoordinatesPlot(title="Settings and scores", columns=settings + scores),
        panels.BarPlot(title="BLEU by variant", metrics=[_BLEU], **_over("variant")),
        panels.ScatterPlot(
            title="BLEU against parameters",
            x=panels.SummaryMetric("params"),
            y=panels.SummaryMetric(_BLEU),
        ),
    ]


def _by_factor(key: str, is_number: bool) -> Any:
    """Base's value of a factor is shared by the variants of every other sweep."""
    if is_number:
        score = panels.SummaryMetric(_BLEU)
        return panels.ScatterPlot(title=f"BLEU by {key}", x=_setting(key), y=score)
    title = f"BLEU by {key}, over all variants with that value"
    return panels.BarPlot(title=title, metrics=[_BLEU], **_over(f"resolved.{key}"))


def _setting(key: str) -> Any:
    return panels.Config(f"resolved.{key}")


def _over(key: str) -> dict[str, Any]:
    return {"groupby": panels.Config(key), "groupby_aggfunc": "mean", "groupby_rangefunc": "minmax"}
