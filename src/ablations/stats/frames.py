"""Verdicts for scores from any program, given as a DataFrame."""

import math
from collections.abc import Hashable

import numpy as np
import pandas as pd

from ablations.errors import UserError, suggest
from ablations.stats import verdicts
from ablations.stats.intervals import Sample

NEEDED = ("variant", "seed", "score")
COLUMNS = "variant seeds score score_sd delta delta_low delta_high p p_adj verdict"


def judge(
    frame: pd.DataFrame, base: Hashable, margin: float | None = None, lower_is_better: bool = False
) -> pd.DataFrame:
    """Return a row for each variant, with its difference from `base` and its verdict.

    `frame` has the columns `variant`, `seed` and `score`, and `item` if scores are per example. A
    difference within `margin` is the same as none. Without a margin, no row is `same`.
    """
    return judge_in_full(frame, base, margin, lower_is_better)[COLUMNS.split()]


def judge_in_full(
    frame: pd.DataFrame, base: Hashable, margin: float | None, lower_is_better: bool
) -> pd.DataFrame:
    """Return all that is known of each variant. Messages name a row by the frame's index."""
    if margin is not None and not (math.isfinite(margin) and margin >= 0):
        raise UserError(f"the margin cannot be {margin}; give the largest difference that is small")
    samples = _samples(_checked(frame))
    if base not in samples:
        raise UserError(f'there is no variant "{base}"; {suggest(str(base), map(str, samples))}')
    samples = {base: samples[base]} | samples
    rows = {name: verdicts.Row(sample) for name, sample in samples.items() if name != base}
    judged = verdicts.judge(
        samples[base], rows, margin=margin, higher_is_better=not lower_is_better
    )
    scores = pd.DataFrame(
        [
            (name, len(sample.seeds), sample.scores.mean(), pd.Series(sample.scores).std())
            for name, sample in samples.items()
        ],
        columns=["variant", "seeds", "score", "score_sd"],
    )
    return scores.join(verdicts.to_frame(judged, samples).reset_index(drop=True))


def _checked(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the columns that count, with numbers as scores. Refuse what would mislead."""
    names = [*NEEDED, *["item"] * ("item" in frame.columns)]
    if any(list(frame.columns).count(name) != 1 for name in names):
        raise UserError(
            f"the columns are {', '.join(map(str, frame.columns))}; give one each of variant, seed "
            "and score, and item if the scores are per example"
        )
    if frame.empty:
        raise UserError("there are no scores; give a row for each variant and seed")
    frame, keys = frame[names], [name for name in names if name != "score"]

    def first(mask: pd.Series | np.ndarray) -> tuple[str, pd.Series]:
        row = frame[mask].iloc[0]
        return f"{frame.index.name or 'row'} {row.name}", row

    for key in keys:
        if (missing := frame[key].isna()).any():
            raise UserError(f"{first(missing)[0]} has no {key}; fill that in, or remove it")
        if key == "seed":  # 1 and 1.0 are one seed
            numbers = pd.to_numeric(frame[key], errors="coerce")
            frame = frame.assign(**{key: numbers}) if numbers.notna().all() else frame
    scores = pd.to_numeric(frame["score"], errors="coerce").to_numpy(float, na_value=np.nan)
    if (invalid := ~np.isfinite(scores)).any():
        place, row = first(invalid)
        raise UserError(
            f'{place} has the score "{row["score"]}"; write a finite number such as 1.5, or leave '
            "out the whole run"
        )
    if (repeated := frame.duplicated(keys)).any():
        place, row = first(repeated)
        way_out = "remove one" + ", or name the examples in a column item" * ("item" not in keys)
        what = ", ".join(f'{key} "{row[key]}"' for key in keys)
        raise UserError(f"{place} is a duplicate: {what} has a score already; {way_out}")
    return frame.assign(score=scores)


def _samples(frame: pd.DataFrame) -> dict[Hashable, Sample]:
    """Return each variant's runs, in the order in which the variants first appear."""
    has_items = "item" in frame
    runs = frame.assign(item=frame.get("item", 0)).set_index(["variant", "seed", "item"])["score"]
    by_item = runs.unstack()
    if len(gaps := np.argwhere(by_item.isna())):
        (variant, seed), item = by_item.index[gaps[0][0]], by_item.columns[gaps[0][1]]
        raise UserError(
            f'variant "{variant}", seed "{seed}" has no score for the item "{item}", which other '
            "runs have; score every run on the same items"
        )
    samples = {}
    for variant in frame["variant"].unique():
        own = by_item.xs(variant, level="variant")
        values, scores = own.to_numpy(), own.to_numpy().mean(axis=1)
        influence = (values - scores[:, None]) / values.shape[1] if has_items else None
        samples[variant] = Sample(list(own.index), scores, influence)
    return samples
