"""`make bench [ARGS="PART..."]`: figures on stdout, progress on stderr."""

import argparse
import sys

import torch

from ablations import UserError
from ablations.training.hardware import Hardware
from benchmarks import (
    busy_core,
    cpu_decoding,
    cpu_training,
    delays,
    dev_sets,
    gpu,
    large_corpus,
    precision,
    profiles,
    released,
    restricted,
    tables,
    whole_runs,
)
from benchmarks.measuring import show

ON_CPU = {
    "model-s": cpu_training.model_s,
    "base-model": cpu_training.base_model,
    "heads": cpu_training.heads,
    "modern": cpu_training.modern,
    "memory": whole_runs.memory,
    "decoding": cpu_decoding.decoding,
    "overhead": whole_runs.overhead,
    "busy-core": busy_core.busy_core,
    "released": released.compare,
    "toy-sweep": whole_runs.toy_sweep,
    "quick-sweep": whole_runs.quick_sweep,
    "dev-sets": dev_sets.dev_sets,
    "precision": precision.compare,
    "restricted": restricted.restricted,
    "large-corpus": large_corpus.prepare_large,
    "tables": tables.tables,
    "delays": delays.delays,
    "profile": profiles.profile,
}
ON_GPU = {"gpu-training": gpu.training, "gpu-sharing": gpu.sharing, "gpu-profile": gpu.profile}


def main() -> None:
    cuda, parts = torch.cuda.is_available(), ON_CPU | ON_GPU
    parser = argparse.ArgumentParser("make bench ARGS=", description="Speed and memory.")
    parser.add_argument("parts", nargs="*", help=f"{', '.join(parts)}; default: this device's")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each program gets")
    arguments = parser.parse_args()
    chosen = arguments.parts or list(ON_GPU if cuda else ON_CPU)
    possible = list(parts if cuda else ON_CPU)
    if not set(chosen) <= set(possible) or arguments.rounds < 1:
        parser.error(f"give at least one round, and parts out of: {', '.join(possible)}")
    devices = [Hardware(torch.device(name), "fp32").name for name in ["cpu", "cuda"][: 1 + cuda]]
    show(
        "hardware", f"{', '.join(devices)}; {cpu_training.THREADS} cores; torch {torch.__version__}"
    )
    try:
        for name in chosen:
            parts[name](arguments.rounds)
    except UserError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
