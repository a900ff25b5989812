"""Training in real DDP processes, with a look at each step's gradient."""

import multiprocessing
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.optim.optimizer import register_optimizer_step_post_hook

from ablations.data.prepared import prepare
from ablations.training.callbacks import Stopped
from ablations.training.fit import fit
from ablations.training.hardware import Hardware
from ablations.training.placement import Rank


def train(config, world=1, device="cpu", **settings):
    """Return each rank's gradients and, unless it was stopped, weights, curve and provenance."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ablations.training.fit", "torch._dynamo"])
    prepare(config.data)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [Rank(local, world, rendezvous=f"{folder}/rendezvous") for local in range(world)]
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
        return [torch.load(f"{folder}/rendezvous{local}") for local in range(world)]


def gradient(optimizer):
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    return torch.cat([weight.grad.flatten().cpu() for weight in weights if weight.grad is not None])


class WatchExchanges(pl.Callback):
    """Notes, for each bucket that DDP reduces, how many gradients the backward pass had made."""

    def __init__(self):
        self.made, self.exchanges = 0, []

    def on_train_start(self, trainer, module):
        def count(_):
            self.made += 1

        def reduce(_, bucket):
            self.exchanges.append(self.made)
            return default_hooks.allreduce_hook(None, bucket)

        for weight in module.parameters():
            weight.register_hook(count)
        trainer.strategy.model.register_comm_hook(None, reduce)


def _rank(config, device, rank, micro_tokens=None, stop_at=None, watch_exchanges=False):
    """The last rank is the one that is told to stop."""
    found, watch = {"gradients": []}, WatchExchanges()
    hardware = Hardware.set_up(config, device, 1, rank)._replace(micro_tokens=micro_tokens)

    def look(optimizer, *_):
        found["gradients"].append(gradient(optimizer))
        if rank.number == rank.world - 1 and len(found["gradients"]) == stop_at:
            signal.raise_signal(signal.SIGTERM)

    register_optimizer_step_post_hook(look)
    with suppress(Stopped):
        corpus, callbacks = prepare(config.data), [watch] * watch_exchanges
        weights = fit(config, corpus, hardware, Path("resume.ckpt"), callbacks=callbacks)
        found |= {"weights": weights.state_dict, "curve": weights.curve}
        found |= {"provenance": weights.provenance, "exchanges": watch.exchanges}
    torch.save(found, f"{rank.rendezvous}{rank.number}")
