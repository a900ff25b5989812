"""The tasks that run inside the peers' environment, one to a process (see `environment.run`).

Each imports only the peer that it needs.
"""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Batches = list[tuple[list[list[str]], int]]  # Sentences, and the most pieces to output for them.


def train(config: dict[str, Any], skip: int) -> dict[str, float]:
    """Run Eole's own training loop, reading the clock after each step."""
    from eole import train_single
    from eole.config.run import TrainConfig
    from eole.modules.transformer_mlp import MLP

    build_trainer = train_single.build_trainer
    marks = []  # Seconds, and real target tokens so far.

    def build_timed_trainer(*args: Any, **kwargs: Any) -> Any:
        trainer = build_trainer(*args, **kwargs)
        trainer.model_saver = None
        # No setting turns off the dropout after the ReLU, which our model does not pay for.
        for module in trainer.model.modules():
            if isinstance(module, MLP):
                module.dropout_1.p = 0.0
        step = trainer._train_step

        def timed_step(batches: Any, norm: int, total: Any, *args: Any, **kwargs: Any) -> None:
            step(batches, norm, total, *args, **kwargs)
            marks.append((time.perf_counter(), total.n_tokens))

        trainer._train_step = timed_step
        return trainer

    train_single.build_trainer = build_timed_trainer
    train_single.main(TrainConfig(**config), device_id=-1)
    (start, before), (end, after) = marks[skip - 1], marks[-1]
    return {"tokens": after - before, "seconds": end - start, "peak_mb": peak_mb()}


def peak_mb() -> float:
    """Return this process's peak memory. On Linux `ru_maxrss` starts from the parent's."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10


def convert(config: dict[str, Any], vocabulary: list[str]) -> None:
    """Turn weights.pt into the model directories eole/ and ctranslate2/."""
    import torch
    from ctranslate2.converters.eole_ct2 import EoleConverter
    from safetensors.torch import save_file

    model = Path("eole").absolute()
    model.mkdir(exist_ok=True)
    vocab = {"src": vocabulary, "tgt": vocabulary, "decoder_start_token": "<s>"}
    (model / "vocab.json").write_text(json.dumps(vocab))
    (model / "config.json").write_text(json.dumps(config))
    weights = {name: tensor.clone() for name, tensor in torch.load("weights.pt").items()}
    save_file(weights, model / "model.00.safetensors")
    EoleConverter(str(model)).convert("ctranslate2", force=True)


def translate_eole(batches: Batches, beam: int, alpha: float) -> dict[str, Any]:
    from eole.config.run import PredictConfig
    from eole.inference_engine import InferenceEnginePY

    config = PredictConfig(
        model_path="./eole",
        src="unused",
        self_attn_backend="pytorch",
        fuse_kvq=True,
        batch_size=len(batches[0][0]),
        beam_size=beam,
        length_penalty="wu",
        alpha=alpha,
        max_length_ratio=0,
    )
    engine = InferenceEnginePY(config)

    def translate(batches: Batches) -> list[list[str]]:
        output = []
        for sentences, limit in batches:
            _, _, best = engine.infer_list(list(map(" ".join, sentences)), {"max_length": limit})
            output += [hypotheses[0].split() for hypotheses in best]
        return output

    return timed(translate, batches)


def translate_ctranslate2(batches: Batches, beam: int, alpha: float) -> dict[str, Any]:
    from ctranslate2 import Translator

    # A batch to each thread is faster than all threads on one batch.
    threads = int(os.environ["OMP_NUM_THREADS"])
    translator = Translator("ctranslate2", inter_threads=threads, intra_threads=1)
    options = {"beam_size": beam, "length_penalty": alpha, "asynchronous": True}

    def translate(batches: Batches) -> list[list[str]]:
        pending = [
            translator.translate_batch(sentences, max_decoding_length=limit, **options)
            for sentences, limit in batches
        ]
        return [future.result().hypotheses[0] for batch in pending for future in batch]

    return timed(translate, batches)


def timed(translate: Callable[[Batches], list[list[str]]], batches: Batches) -> dict[str, Any]:
    translate(batches[-1:])  # A first call pays for lazy set-up.
    start = time.perf_counter()
    output = translate(batches)
    return {"output": output, "seconds": time.perf_counter() - start}


if __name__ == "__main__":
    task = sys.argv[1]
    result = globals()[task](**json.loads(Path(f"{task}.job").read_text()))
    Path(f"{task}.result").write_text(json.dumps(result))
