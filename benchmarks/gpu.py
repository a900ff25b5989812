"""The paper's base model on one GPU. It needs no corpus: the sentences are synthetic."""

import tempfile
from dataclasses import replace
from functools import partial

from ablations import load_config
from ablations.data.prepared import prepare
from benchmarks import plain_loop, product
from benchmarks.measuring import alternate, judge, matmul_rate, operations_a_token, show
from benchmarks.whole_runs import command, records
from benchmarks.workload import Workload, isolated, synthetic


def training(rounds: int) -> None:
    config = load_config("paper", {"train.precision": "bf16"})
    work = Workload(config, *synthetic(300_000, config.data.vocab_size, 29), 50, 150, "cuda")
    eager = replace(work, environment={"ABLATIONS_COMPILE": "0"})
    programs = {
        "ours": partial(isolated, product.tokens_per_second, work),
        "ours, not compiled": partial(isolated, product.tokens_per_second, eager),
        "plain loop": partial(isolated, plain_loop.tokens_per_second, work),
    }
    rates = alternate(programs, min(rounds, 2))
    for name, rate in rates.items():
        show(f"base model, bf16, {name}", f"{rate} target tokens/s")
    ours, limit = rates["ours"].median, isolated(matmul_rate, "cuda", "bf16", 1)
    judge("base model, bf16", ours, " tokens/s", least=700_000)
    judge("base model, against the plain loop", ours / rates["plain loop"].median, "×", least=1.5)
    operations = operations_a_token(config, len(work.source.ids) / len(work.target.ids))
    share = f"{ours * operations / limit:.0%} of {limit / 1e12:.0f} TFLOP/s"
    show("base model, share of the matmul rate", share)


def sharing(_: int) -> None:
    """Whole `toy` runs, scoring and start-up included."""
    prepare(load_config("toy").data)
    for name, options in (("one at a time", ["--jobs=1", "--seeds=1"]), ("sharing the card", [])):
        with tempfile.TemporaryDirectory() as folder:
            seconds, _output = command(folder, "sweep", "heads", "--config=toy", *options)
            show(
                f"toy runs, {name}", f"{len(records(folder, 'toy')) * 3600 / seconds:,.0f} an hour"
            )
