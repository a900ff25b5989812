"""The ranks of one run: Lightning's DDP for the gradients, and a gloo group for the rest."""

import os
import sys
from datetime import timedelta
from typing import Any

import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy
from torch import distributed

from ablations.training.hardware import Hardware
from ablations.training.placement import Rank


class ForkedEnvironment(LightningEnvironment):
    """Our ranks exist already. Lightning would start its own, or guess them from Slurm's."""

    def __init__(self, rank: Rank) -> None:
        super().__init__()
        self._rank = rank

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self._rank.local

    def node_rank(self) -> int:
        return self._rank.node


class ProcessGroup:
    """Making one waits until all the ranks have joined. A lone rank talks to no one."""

    def __init__(self, hardware: Hardware) -> None:
        rank = hardware.rank
        self._world = rank.world
        if rank.world == 1:
            return
        os.environ.setdefault("OMP_NUM_THREADS", str(hardware.threads))  # or Lightning chooses
        if rank.nodes == 1:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        cuda = hardware.device.type == "cuda"
        store = distributed.FileStore(rank.rendezvous, rank.world)
        store.set_timeout(timedelta(minutes=30))  # a node may have to prepare the corpus first
        distributed.init_process_group(
            "nccl" if cuda else "gloo",
            store=store,
            rank=rank.number,
            world_size=rank.world,
            device_id=hardware.device if cuda else None,
        )
        self._hosts = distributed.new_group(backend="gloo")  # so that no GPU has to wait

    def strategy(self) -> DDPStrategy | str:
        # Without this option, DDP lays out its buckets anew after a process's first step, and a
        # resumed run would add its gradients in another order.
        return DDPStrategy(find_unused_parameters=True) if self._world > 1 else "auto"

    def any(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether any rank has set it."""
        if self._world == 1:
            return list(flags)
        counts = torch.tensor(flags, dtype=torch.int32)
        distributed.all_reduce(counts, group=self._hosts)
        return counts.bool().tolist()

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value."""
        values = [value] * self._world
        if self._world > 1:
            distributed.all_gather_object(values, value, group=self._hosts)
        return values

    def close(self) -> None:
        if self._world > 1:
            distributed.barrier(self._hosts)
            distributed.destroy_process_group()
