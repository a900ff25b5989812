"""Training speed on the CPU, beside the plain loop and Eole."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import torch

from ablations import load_config
from ablations.data.batching import Sentences
from ablations.sweeps.designs import parameters_of
from ablations.training.hardware import has_bf16
from benchmarks import plain_loop, product
from benchmarks.eole_peer import environment, training
from benchmarks.measuring import alternate, judge, matmul_rate, operations_a_token, show
from benchmarks.workload import Workload, isolated, multi30k

THREADS = joblib.cpu_count(only_physical_cores=True)
PRECISIONS = ["fp32", "bf16"] if has_bf16(torch.device("cpu")) else ["fp32"]


def model_s(rounds: int) -> None:
    _compare("model S", _workload("multi30k", 10, 60), rounds, {"fp32": 2.3, "bf16": 4.0})


def base_model(rounds: int) -> None:
    """Train on Multi30k's sentences, under the paper's 37,000 rows of vocabulary."""
    _compare("base model", _workload("paper", 2, 4), rounds, {"fp32": 1.2, "bf16": 1.5})


def heads(rounds: int) -> None:
    work = _workload("multi30k", 10, 60)
    programs = {
        f"{h} heads": partial(isolated, product.tokens_per_second, work.changed({"model.heads": h}))
        for h in (8, 32)
    }
    eight, thirty_two = alternate(programs, rounds).values()
    judge(
        "model S, a step with 32 heads against 8", eight.median / thirty_two.median, "×", most=1.4
    )


def modern(rounds: int) -> None:
    work = _workload("multi30k", 10, 60)
    todays = {"norm": "pre", "norm_type": "rms", "activation": "swiglu", "positions": "rotary"}
    works = {"base": work, "modern": work.changed({"model": todays | {"d_ff": 341}})}
    programs = {name: partial(isolated, product.tokens_per_second, w) for name, w in works.items()}
    rates = alternate(programs, rounds)
    for name, each in works.items():
        size = f"{parameters_of(each.config):,} parameters"
        show(f"model S, {name}", f"{rates[name]} target tokens/s; {size}")
    share = rates["modern"].median / rates["base"].median
    judge("pre-norm, RMSNorm, SwiGLU and rotary against base", share, "×", least=0.85)


def _workload(config: str, warmup_steps: int, steps: int) -> Workload:
    settings = load_config(config, {"train.batch_tokens": 2000})
    return Workload(settings, *multi30k(), warmup_steps, steps, threads=THREADS)


def _compare(name: str, work: Workload, rounds: int, targets: dict[str, float]) -> None:
    environment.install()
    programs = {}
    for precision in PRECISIONS:
        one = work.changed({"train.precision": precision})
        programs[f"ours, {precision}"] = partial(isolated, product.tokens_per_second, one)
        programs[f"plain loop, {precision}"] = partial(isolated, plain_loop.tokens_per_second, one)
        programs[f"Eole, {precision}"] = partial(_eole, one)
    without = work.changed({"train.precision": PRECISIONS[-1]})
    programs["ours without C kernels"] = partial(
        isolated,
        product.tokens_per_second,
        replace(without, environment={"ABLATIONS_KERNELS": "0"}),
    )
    rates = alternate(programs, rounds)
    for program, rate in rates.items():
        show(f"{name}, {program}", f"{rate} target tokens/s")
    operations = operations_a_token(work.config, len(work.source.ids) / len(work.target.ids))
    for precision in PRECISIONS:
        allowed = PRECISIONS if precision == "bf16" else ["fp32"]
        best = max(rates[f"{peer}, {p}"].median for peer in ("plain loop", "Eole") for p in allowed)
        ours = rates[f"ours, {precision}"].median
        judge(
            f"{name}, {precision}, against the best peer",
            ours / best,
            "×",
            least=targets[precision],
        )
        limit = isolated(matmul_rate, "cpu", precision, THREADS)
        share = f"{ours * operations / limit:.0%} of {limit / 1e9:.0f} GFLOP/s"
        show(f"{name}, {precision}, share of the matmul rate", share)
    if "bf16" not in PRECISIONS:
        show(f"{name}, bf16", "not measured: this CPU has no bf16 instructions")


def without_eos(side: Sentences) -> list[list[int]]:
    return [row[:-1].tolist() for row in np.split(side.ids, side.lengths.cumsum()[:-1])]


def _eole(work: Workload) -> float:
    config, model = work.config, work.config.model
    with tempfile.TemporaryDirectory() as folder:
        return training.tokens_per_second(
            Path(folder),
            source=without_eos(work.source),
            target=without_eos(work.target),
            vocab_size=config.data.vocab_size,
            **model.model_dump(include={"layers", "d_model", "d_ff", "heads"}),
            batch_tokens=config.train.batch_tokens,
            precision=config.train.precision,
            threads=work.threads,
            warmup_steps=work.warmup_steps,
            steps=work.steps,
        )[0]
