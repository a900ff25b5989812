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
    compiled = replace(work, environment={"ABLATIONS_COMPILE": "1"})
    programs = {
        "ours": partial(isolated, product.tokens_per_second, work),
        "ours, compiled": partial(isolated, product.tokens_per_second, compiled),
        "plain loop": partial(isolated, plain_loop.tokens_per_second, work),
    }
    rates = alternate(programs, min(rounds, 2))
    for name, rate in rates.items():
        show(f"base model, bf16, {name}", f"{rate} target tokens/s")
    operations = operations_a_token(config, len(work.source.ids) / len(work.target.ids))
    plain, limit = rates.pop("plain loop").median, isolated(matmul_rate, "cuda", "bf16", 1)
    for name, rate in rates.items():
        judge(
            f"{name}, against the paper's run in an hour", rate.median, " tokens/s", least=700_000
        )
        judge(f"{name}, against the plain loop", rate.median / plain, "×", least=1.5)
        share = f"{rate.median * operations / limit:.0%} of {limit / 1e12:.0f} TFLOP/s"
        show(f"{name}, share of the matmul rate", share)


def sharing(_: int) -> None:
    """Whole `toy` runs, scoring and start-up included."""
    prepare(load_config("toy").data)
    for name, options in (("one at a time", ["--jobs=1", "--seeds=1"]), ("sharing the card", [])):
        with tempfile.TemporaryDirectory() as folder:
            seconds, _output = command(folder, "sweep", "heads", "--config=toy", *options)
            show(
                f"toy runs, {name}", f"{len(records(folder, 'toy')) * 3600 / seconds:,.0f} an hour"
            )
