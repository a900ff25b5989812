"""What the live page shows of a study: its runs in progress, their curves and the table so far.

It reads only what the runs write anyway, so they do no work for it.
"""

import math
import os
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ablations.config.identity import variant_name, variant_of
from ablations.config.schema import Config
from ablations.config.sources import read_code
from ablations.errors import UserError
from ablations.reports.charts import literal
from ablations.reports.figures import COLOURS
from ablations.reports.formatting import truncate
from ablations.reports.results import Results, tabulate
from ablations.reports.summary import summary
from ablations.reports.table3 import rows_table
from ablations.reports.writers import render
from ablations.store.activity import Activity, activities
from ablations.store.jobs import Job, begun_job
from ablations.store.records import Study

_CURVES = {"train_loss": "Training loss", "dev_ppl": "Dev perplexity"}
_MOST_RUNNING, _MOST_FINISHED, _MOST_POINTS, _LONGEST_NAME = 16, 30, 300, 24
_MOST_TIME_TABULATING = 0.05
"""While runs train, the table takes at most this share of one core."""

Point = Mapping[str, float]


class Curve(NamedTuple):
    config: Config
    points: Sequence[Point]
    is_running: bool


def table_so_far(results: Results) -> str:
    """Return the HTML of the study's answer and its rows, as the report will have them."""
    table = rows_table(results, results.once_each(), "Each row")
    if "note" in table.cells:  # a planned seed is missing only once the sweep is over
        table.cells["note"] = table.cells["note"].str.replace(
            r"(?<=\d) missing", " to come", regex=True
        )
    return part("table", statements=summary(results), table=table, warnings=results.data_warnings())


def part(name: str, **values: Any) -> str:
    """Return the HTML of one of the parts that the page replaces when they change."""
    return render(f"live/{name}.html", **values)


class LiveStudy:
    """One study's state, for any number of pages. Its table is made anew only when it has to be."""

    def __init__(self, study: Study) -> None:
        self._study, self._lock = study, threading.Lock()
        self._results: Results | None = None
        self._table, self._problem = "", ""
        self._inputs: object = None
        self._next_table = 0.0

    def state(self) -> dict[str, Any]:
        """Return the page's changing parts as HTML, and its charts as Plotly's figures."""
        study, commands = self._study, activities(self._study)
        jobs = _in_progress(study, commands)
        with self._lock:
            self._update_table(is_training=bool(commands or jobs))
            results, table, problem = self._results, self._table, self._problem
        histories = {job: _history(job) for job in jobs[:_MOST_RUNNING]}
        curves = [Curve(job.config, points, True) for job, points in histories.items()]
        curves += _finished_curves(results) if results else []
        base, names = study.base().config, dict[Config, str]()
        for row in results.variants if results else ():
            names.setdefault(row.config, row.label)
        for config in (variant_of(curve.config) for curve in curves):
            names.setdefault(config, variant_name(base, config))
        progress = part(
            "progress",
            commands=commands,
            runs=[_row(job, points, names) for job, points in histories.items()],
            more=len(jobs) - len(histories),
            results=results,
            problem=problem,
        )
        return {
            "parts": {"progress": progress, "table": table},
            "figures": {key: _figure(key, curves, names) for key in _CURVES},
        }

    def _update_table(self, *, is_training: bool) -> None:
        if is_training and time.monotonic() < self._next_table:
            return
        if (inputs := _inputs_of(self._study)) == self._inputs:
            return
        start = time.thread_time()
        try:
            self._results = tabulate(self._study)
            self._table, self._problem = table_so_far(self._results), ""
        except (UserError, OSError) as error:  # the runs in progress can still be shown
            self._results, self._table, self._problem = None, "", str(error)
        self._inputs = inputs
        self._next_table = time.monotonic() + (time.thread_time() - start) / _MOST_TIME_TABULATING


def latest(studies: Sequence[Study]) -> Study:
    """Return the study that a command began on last, of those that are in progress if any are."""

    def began(study: Study) -> tuple[bool, bool, float]:
        planned = (study.results / "study.json").stat().st_mtime  # each command writes it
        return bool(activities(study)), study.runs.is_dir(), planned

    return max(studies, key=began)


def _inputs_of(study: Study) -> object:
    """Return what changes whenever the table may, without reading the records."""
    stamps = {}
    for folder in ("", "records", "failures", "sweeps"):
        with suppress(FileNotFoundError), os.scandir(study.results / folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.name.endswith((".json", ".npz")):
                        stamps[entry.path] = entry.stat().st_mtime_ns
    return stamps, [read_code(name) for name in study.base().plugins]


def _in_progress(study: Study, commands: Sequence[Activity]) -> list[Job]:
    """Return the runs that are training or about to, those that are training first."""
    handed_out = {run_id for command in commands for run_id in command.running}
    finished = {path.stem for path in study.results.glob("records/*.json")}
    unfinished = {path.name for path in study.runs.glob("*/")} - finished
    jobs = [job for run_id in sorted(handed_out | unfinished) if (job := begun_job(study, run_id))]
    jobs = [job for job in jobs if job.id in handed_out or job.is_locked()]
    return sorted(jobs, key=lambda job: (not job.progress(), job.config.seed, job.variant))


def _history(job: Job) -> list[Point]:
    """Leave out the points of an earlier attempt that the run has not reached again."""
    step = job.progress().get("step", 0)
    return [point for point in job.history() if point["step"] <= step]


def _finished_curves(results: Results) -> list[Curve]:
    """Return the curves of base, which the others are read against, and of the latest runs."""
    of_base = {record.id for record in results.variants[0].records[:3]}
    records = sorted(
        results.records, key=lambda r: (r.id in of_base, r.provenance.get("finished", ""))
    )
    return [Curve(record.config, record.curve, False) for record in records[-_MOST_FINISHED:]]


def _row(job: Job, points: Sequence[Point], names: Mapping[Config, str]) -> dict[str, Any]:
    last, steps = points[-1] if points else {}, job.config.train.steps
    step, variant = int(last.get("step", 0)), variant_of(job.config)
    perplexities = [point["dev_ppl"] for point in points if "dev_ppl" in point]
    if not step:
        left = "starting"
    elif job.pause_mark.exists():
        left = "paused"
    elif step == steps:
        left = "scoring"
    else:
        left = _clock(last["seconds"] * (steps - step) / step)
    return {
        "name": names[variant],
        "colour": _colour(variant, names),
        "seed": job.config.seed,
        "step": step,
        "steps": steps,
        "loss": f"{last['train_loss']:.3f}" if step else "",
        "ppl": f"{perplexities[-1]:.2f}" if perplexities else "",
        "speed": f"{last['tokens'] / last['seconds']:,.0f}" if last.get("seconds") else "",
        "left": left,
    }


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(math.ceil(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes:02} min"
    return f"{minutes} min {seconds:02} s" if minutes else f"{seconds} s"


def _colour(variant: Config, names: Mapping[Config, str]) -> str:
    return COLOURS[list(names).index(variant) % len(COLOURS)]


def _figure(key: str, curves: Sequence[Curve], names: Mapping[Config, str]) -> dict[str, Any]:
    """Draw a line for each run, in its variant's colour. Finished runs are faint beside others."""
    traces, in_legend = [], set[Config]()
    is_training, order = any(curve.is_running for curve in curves), list(names)
    for config, points, is_running in curves:
        points = [point for point in points if math.isfinite(point.get(key, math.nan))]
        if not points:
            continue
        points = points[:: -math.ceil(len(points) / _MOST_POINTS)][::-1]  # the last one stays
        variant = variant_of(config)
        name = names[variant]
        traces.append(
            {
                "x": [point["step"] for point in points],
                "y": [point[key] for point in points],
                "uid": f"{order.index(variant)}-{config.seed}-{is_running:d}",
                "name": literal(truncate(name, _LONGEST_NAME)),
                "meta": [literal(f"{name} seed={config.seed}")],
                "hovertemplate": "%{meta[0]}<br>step %{x}: %{y:.4~g}<extra></extra>",
                "legendgroup": str(order.index(variant)),
                "legendrank": order.index(variant),
                "showlegend": variant not in in_legend,
                "mode": "lines+markers" if is_running and len(points) < 30 else "lines",
                "line": {"color": _colour(variant, names), "width": 2.5 if is_running else 1.3},
                "opacity": 0.4 if is_training and not is_running else 1,
            }
        )
        in_legend.add(variant)
    axis = {"gridcolor": "#ececec", "zeroline": False, "automargin": True}
    layout = {
        "title": {"text": _CURVES[key], "x": 0, "font": {"size": 15}},
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "margin": {"l": 45, "r": 10, "t": 35, "b": 40},
        "xaxis": axis | {"title": {"text": "step"}, "rangemode": "tozero"},
        "yaxis": axis | {"type": "log" if key == "dev_ppl" else "linear"},
        "showlegend": True,
        "legend": {"tracegroupgap": 0},
        "hovermode": "closest",
        "uirevision": key,  # an update keeps the reader's zoom
    }
    return {"data": traces, "layout": layout}
