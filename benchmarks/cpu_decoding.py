"""Beam 4 on the dev set, with the same trained weights in the product, Eole and CTranslate2."""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

from sacrebleu import corpus_bleu

from ablations.config.schema import Config
from ablations.data.batching import Sentences
from ablations.data.prepared import prepare
from ablations.store.checkpoints import load_weights
from ablations.training.finished import module_of
from ablations.training.hardware import Hardware
from ablations.training.scoring import translate
from benchmarks.cpu_training import THREADS, without_eos
from benchmarks.eole_peer import decoding as peers
from benchmarks.measuring import alternate, judge, show
from benchmarks.whole_runs import trained_model_s
from benchmarks.workload import isolated


def decoding(rounds: int) -> None:
    record, weights = trained_model_s("pre")
    data = prepare(record.config.data)
    dev, outputs = data.held_out["dev"], {}

    def rate(name: str, engine: partial[tuple[list[list[int]], float]]) -> float:
        outputs[name], seconds = engine()
        return len(dev.references) / seconds

    with tempfile.TemporaryDirectory() as folder:
        state = load_weights(weights).state_dict
        peers.export(Path(folder), state, heads=record.config.model.heads)
        engines = {"ours": partial(isolated, _ours, record.config, weights)}
        for name in ("Eole", "CTranslate2"):
            arguments = Path(folder), name.lower(), without_eos(dev.source)
            engines[name] = partial(peers.translate, *arguments, threads=THREADS)
        rates = alternate({name: partial(rate, name, e) for name, e in engines.items()}, rounds)
    for name, found in outputs.items():
        bleu = corpus_bleu([data.subwords.decode(ids) for ids in found], [dev.references]).score
        pieces = sum(map(len, found)) / len(found)
        show(
            f"beam 4, {name}",
            f"{rates[name]} sentences/s; {pieces:.1f} pieces each, BLEU {bleu:.1f}",
        )
    judge("beam 4, against Eole", rates["ours"].median / rates["Eole"].median, "×", least=3)
    ahead = rates["ours"].median / rates["CTranslate2"].median
    judge("beam 4, against CTranslate2", ahead, "×", least=1.2)
    plain = isolated(_plain, record.config, weights)
    changed = sum(ours != theirs for ours, theirs in zip(outputs["ours"], plain, strict=True))
    judge("beam 4, translations that differ from the plain code's", changed, "", most=0)


def _plain(config: Config, weights: Path) -> list[list[int]]:
    os.environ["ABLATIONS_FAST"] = "0"
    return _ours(config, weights)[0]


def _ours(config: Config, weights: Path) -> tuple[list[list[int]], float]:
    Hardware.set_up(config, "cpu", THREADS)
    model = module_of(load_weights(weights)).model
    source = prepare(config.data).held_out["dev"].source
    shortest = Sentences(*source.take(source.lengths.argsort()[:64]))
    translate(model, shortest, config.decode)  # the peers get a warm-up call too
    start = time.perf_counter()
    return translate(model, source, config.decode), time.perf_counter() - start
