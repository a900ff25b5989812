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
    large_corpus,
    precision,
    profiles,
    released,
    restricted,
    tables,
    whole_runs,
)
from benchmarks.measuring import show

PARTS = {
    "model-s": cpu_training.model_s,
    "base-model": cpu_training.base_model,
    "heads": cpu_training.heads,
    "modern": cpu_training.modern,
    "memory": whole_runs.memory,
    "decoding": cpu_decoding.decoding,
    "overhead": whole_runs.overhead,
    "busy-core": busy_core.busy_core,
    "released": released.compare,
    "released-quick": released.quick,
    "released-sweep": released.sweep,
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


def main() -> None:
    parser = argparse.ArgumentParser("make bench ARGS=", description="Speed and memory on a CPU.")
    parser.add_argument("parts", nargs="*", help=f"{', '.join(PARTS)}; default: all")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each program gets")
    arguments = parser.parse_args()
    chosen = arguments.parts or list(PARTS)
    if not set(chosen) <= PARTS.keys() or arguments.rounds < 1:
        parser.error(
            f"give at least one round, and parts out of: {', '.join(PARTS)}; a GPU is measured by "
            "`make gpu-check`"
        )
    cpu = Hardware(torch.device("cpu"), "fp32").name
    show("hardware", f"{cpu}; {cpu_training.THREADS} cores; torch {torch.__version__}")
    try:
        for name in chosen:
            PARTS[name](arguments.rounds)
    except UserError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
