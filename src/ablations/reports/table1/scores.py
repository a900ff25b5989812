"""The BLEU that a study has found for each layer type, to stand beside its cost."""

from pathlib import Path
from typing import NamedTuple

from ablations.reports.table import cell
from ablations.reports.table1.stated import STATED
from ablations.reports.table3 import build_table
from ablations.store.records import Study


class Score(NamedTuple):
    bleu: float
    sd: float | None
    note: str


class Scores(NamedTuple):
    by_layer: dict[str, Score]
    source: str
    """Where they come from, as a note."""


def scores_in(folder: Path) -> Scores | None:
    """Table 3's own figures for the variants that change the layer type alone."""
    study = Study(folder.name)
    if not study.exists() or not study.records():
        return None
    base = study.base()
    model = base.config.model
    layers = {f"encoder_layer={layer}": layer for layer in STATED}
    if model.window_of("encoder"):
        layers["encoder_layer=attention"] = "restricted"
    if own := layers.get(f"encoder_layer={model.encoder_layer}"):
        layers["base"] = own
    by_layer = {
        layers[row["variant"]]: Score(row["bleu"], row["bleu_sd"], cell("{}", row["note"]))
        for row in build_table(study).frame.dropna(subset="bleu").to_dict("records")
        if row["variant"] in layers
    }
    data = "synthetic data" if base.synthetic else "the dev set"
    source = f'BLEU is on {data}, from the study "{study.name}" with its own sizes, r and k.'
    return Scores(by_layer, source)
