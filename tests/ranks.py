"""Training in real DDP processes, with a look at each step's gradient."""

import logging
import multiprocessing
import resource
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ablations.data.prepared import prepare
from ablations.training.fit import fit
from ablations.training.hardware import Hardware
from ablations.training.placement import Rank
from ablations.training.resuming import Stopped


def train(config, world=1, device="cpu", **settings):
    """For each rank: its gradients, and unless it was stopped, weights, curve and provenance."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ablations.training.fit", "torch._dynamo"])
    prepare(config.data)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [Rank(local, world, meeting=f"{folder}/meeting") for local in range(world)]
        processes = [
            context.Process(target=_rank, args=(config, device, rank), kwargs=settings)
            for rank in ranks
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
            process.kill()
        assert [process.exitcode for process in processes] == [0] * world
        return [torch.load(f"{folder}/meeting{local}") for local in range(world)]


def _rank(config, device, rank, micro_tokens=None, stop_at=None, spare_bytes=None):
    """The last rank is the one that is told to stop, or is short of memory."""
    data, found = prepare(config.data), {"gradients": []}
    hardware = Hardware.set_up(config, device, 1, rank)._replace(micro_tokens=micro_tokens)
    is_last = rank.number == rank.world - 1

    def look(optimizer, *_):
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        found["gradients"].append(torch.cat([weight.grad.flatten().cpu() for weight in weights]))
        if is_last and len(found["gradients"]) == stop_at:
            signal.raise_signal(signal.SIGTERM)

    def run_short(*_):
        """As the first step begins."""
        limit = psutil.Process().memory_info().data + spare_bytes
        resource.setrlimit(resource.RLIMIT_DATA, (limit, usual[1]))
        hook.remove()

    def relieve(_):
        """At the first warning. Near its limit, the C library may abort the process."""
        resource.setrlimit(resource.RLIMIT_DATA, usual)

    if is_last and spare_bytes:
        usual = resource.getrlimit(resource.RLIMIT_DATA)
        hook = register_module_forward_pre_hook(run_short)
        logging.getLogger("ablations.training.module").addFilter(relieve)
    register_optimizer_step_pre_hook(look)
    with suppress(Stopped):
        dev, checkpoint = data.held_out["dev"], Path("resume.ckpt")
        trained = fit(config, data.source, data.target, dev, hardware, lambda _: None, checkpoint)
        found |= {"weights": trained.model.cpu().state_dict(), "curve": trained.curve}
        found["provenance"] = trained.provenance
    torch.save(found, f"{rank.meeting}{rank.number}")
