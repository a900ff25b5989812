"""The metric that `--metric` and `--margin` choose: a shipped one, or a user's function."""

import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from ablations.config import plugins, sources
from ablations.config.schema import DataConfig
from ablations.data.prepared import dev_set_of
from ablations.errors import UserError, suggest
from ablations.metrics import BLEU, SHIPPED, Metric, Predictions, plain_name

_SETTING = "the metric"
_TRIAL_SENTENCES = 5


def choose_metric(name: str = BLEU.name, margin: float | None = None) -> Metric:
    """Return the metric of this name. A `margin` replaces its own, and is in its units."""
    if not isinstance(name, str):
        raise UserError('the metric must be a string; name it, as in "module:function"')
    if margin is not None and not _is_margin(margin):
        raise UserError(f"the margin cannot be {margin}; give a difference, such as {BLEU.margin}")
    if plain_name(name) in SHIPPED:
        metric = SHIPPED[plain_name(name)]
    elif re.fullmatch(r"test[/_]\w+", name.lower()):
        raise UserError(f'"{name}" is a metric and a set; ask for {name[5:]} with --split test')
    elif re.fullmatch(r"\w+(\.\w+)*:\w+", name):
        metric = _users_metric(name)
    else:
        advice = f"{suggest(plain_name(name), SHIPPED)} (your own is named as module:function)"
        raise UserError(f'unknown metric "{name}"; {advice}')
    return metric if margin is None else replace(metric, margin=margin, margin_is_relative=False)


def try_out(metric: Metric, data: DataConfig) -> None:
    """Score a few dev sentences, so that a faulty function is found before any training."""
    dev = dev_set_of(data)
    lines, references = dev.source_lines[:_TRIAL_SENTENCES], dev.references[:_TRIAL_SENTENCES]
    cut_short = [reference.rsplit(" ", 1)[0] for reference in references]
    unused = np.ones(len(lines))
    metric.measure(Predictions(lines, cut_short, references, unused, unused))


def _users_metric(reference: str) -> Metric:
    """Return the mean over sentences of what the function gives."""
    from ablations.reports.frame import is_free_name  # pandas; a plain sweep starts without it

    module, _, name = reference.partition(":")
    files = sources.source_files(module)
    with redirect_stdout(sys.stderr):  # stdout may be JSON
        function = sources.load_current(reference, _SETTING)
    if not callable(function):
        raise _refusal(reference, "it must be a function of sources, translations and references")
    if not files:
        raise _refusal(reference, "scores are stored by their code, so define it in a .py file")
    lower_is_better = getattr(function, "lower_is_better", False)
    if not isinstance(lower_is_better, bool):
        raise _refusal(reference, f"its lower_is_better is {lower_is_better!r}; give True or False")
    margin = getattr(function, "margin", None)
    if margin is not None and not _is_margin(margin):
        raise _refusal(reference, f"its margin is {margin!r}; give a number from 0 up, or None")

    def measure(predictions: Predictions) -> tuple[np.ndarray]:
        scores = _scores(function, reference, predictions)
        return (np.column_stack([scores, np.ones_like(scores)]),)

    name = name if is_free_name(name) else reference
    return Metric(
        name=name,
        label=name,
        long_name=name,
        arrays=(reference,),
        measure=measure,
        score=lambda sums: sums[..., 0] / sums[..., 1],
        higher_is_better=not lower_is_better,
        margin=None if margin is None else float(margin),
        code=f"{reference}-{sources.hash_of_code(files)}",
    )


def _is_margin(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf


def _scores(function: Callable[..., Any], reference: str, predictions: Predictions) -> np.ndarray:
    """Call the function, and refuse anything but one finite number for each sentence."""
    texts = predictions.sources, predictions.hypotheses, predictions.references
    try:
        with plugins.working_folder_on_path(), redirect_stdout(sys.stderr):
            result = function(*map(list, texts))
            if hasattr(result, "tolist"):  # a tensor may be on a GPU
                result = result.tolist()
            elif isinstance(result, Iterator):
                result = list(result)
    except (Exception, SystemExit) as error:
        raise _fault(reference, f"raised {plugins.explain(error, reference)}") from None
    size = len(predictions.sources)
    if not isinstance(result, list | tuple):
        raise _fault(reference, f"gave a {type(result).__name__}, not a list of {size} scores")
    if len(result) != size:
        raise _fault(reference, f"gave {len(result)} score(s) for {size} sentences")
    for line, score in enumerate(result, 1):
        if not _is_finite(score):
            blank = "" if predictions.hypotheses[line - 1].strip() else ", a blank translation"
            raise _fault(reference, f"gave {score!r:.60} for sentence {line}{blank}")
    return np.array([float(score) for score in result])


def _is_finite(score: Any) -> bool:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        return math.isfinite(score)
    return False


def _fault(reference: str, problem: str) -> UserError:
    return UserError(
        f'the metric "{reference}" {problem}; it must take lists of sources, translations and '
        "references, and give a finite number for each sentence"
    )


def _refusal(reference: str, problem: str) -> UserError:
    return plugins.refusal(reference, problem, _SETTING)
