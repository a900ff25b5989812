"""A study's records as tidy DataFrames: a row for each run, each step or each sentence."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ablations.config.identity import variant_name
from ablations.errors import UserError, suggest
from ablations.metrics import BLEU, METRICS, sentence_bleu
from ablations.reports.formatting import Row
from ablations.reports.rescoring import read_lines, text_path
from ablations.reports.run_scores import studies_scored_on, with_scores
from ablations.reports.variants import Variant, gather, read_records
from ablations.store.evaluations import SPLITS, Evaluations
from ablations.store.records import Record, Study, without_test

LEVELS = ("run", "step", "sentence")
_TEXTS = {"source": "src", "reference": "ref", "translation": "hyp"}


def tidy(study: Study, level: str, split: str) -> pd.DataFrame:
    """Return the finished runs at this level. Test scores are there only if `split` is test."""
    splits = [*SPLITS, *Evaluations.names(study.results) * (level == "sentence")]
    for kind, given, known in (("level", level, LEVELS), ("split", split, splits)):
        if given not in known:
            raise UserError(f'unknown {kind} "{given}"; {suggest(str(given), known)}')
    runs = list(_named_runs(study))
    if level == "step":
        return pd.DataFrame(names | point for run, names in runs for point in run.curve)
    if level == "sentence":
        studies_scored_on([study], split)
        alone = [Variant("", run.config, {}, records=[run]) for run, _ in runs]
        frames = [
            pd.DataFrame(names | _sentences(study, scored, split))
            for scored, (_, names) in zip(with_scores(study, alone, split), runs, strict=True)
            if scored.runs
        ]
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()
    return pd.DataFrame(
        {"id": run.id, "variant": names["variant"]}
        | run.config.flat()
        | (run.metrics if split == "test" else without_test(run.metrics))
        | names
        for run, names in runs
    )


def _named_runs(study: Study) -> Iterator[tuple[Record, Row]]:
    """Yield each run with its names. A run that several sweeps list is under the first."""
    base, (records, _) = study.base().config, read_records(study)
    rows = {run.id: row for row in reversed(gather(study, records)) for run in row.records}
    searches = {run: trial.search for trial in study.trials() for run in trial.runs}
    for run in records:
        name, row = variant_name(base, run.config), rows.get(run.id)
        sweep = row.sweep or None if row else searches.get(run.id)
        names = {"variant": name, "sweep": sweep, "label": row.label if row else name}
        yield run, {"id": run.id, **names, "seed": run.config.seed}


def _sentences(study: Study, scored: Variant, split: str) -> Row:
    """Return a run's columns. The texts are None unless they are in its folder under `runs/`."""
    (run,), stacked = scored.runs, scored.sentences
    arrays = {name: array[0] for name, array in stacked.items()}
    size = len(arrays["tokens"])
    sets = np.array(run.config.data.dev_sets)[arrays["set"]] if "set" in arrays else split
    columns: Row = {"set": sets, "line": np.arange(1, size + 1)}
    for name, metric in METRICS.items():
        score = sentence_bleu if metric is BLEU else metric.score
        columns[name] = score(metric.statistics(stacked)[0]) if metric.is_in(arrays) else np.nan
    columns |= {name: arrays.get(name, np.nan) for name in ("nll", "tokens", "source_words")}
    paths = {name: text_path(study, run, split, kind) for name, kind in _TEXTS.items()}
    return columns | {name: read_lines(path, size) for name, path in paths.items()}
