"""The public LightningModule and LightningDataModule, on a stock Trainer."""

import itertools
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from models import assert_near
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.plugins import MixedPrecision
from torch._dynamo.testing import CompileCounterWithBackend

from ablations import TranslationDataModule, TranslationModule, UserError, load_config
from ablations.model.fast import fused_attention
from ablations.training.optimizers import learning_rate
from ablations.training.scoring import perplexity

SMALL = {"model.layers": 1, "model.d_model": 32, "model.d_ff": 32, "model.dropout": 0}
SMALL |= {"train.steps": 8, "train.batch_tokens": 100, "train.eval_every": 4}
SMALL |= {"decode.beam": 2, "decode.max_extra": 1}
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}

pytestmark = [
    pytest.mark.usefixtures("workdir"),
    pytest.mark.filterwarnings("ignore::pytorch_lightning.utilities.warnings.PossibleUserWarning"),
]


def fitted(changes=None, ckpt_path=None, kind=TranslationModule, **options):
    config = load_config("toy", SMALL | (changes or {}))
    torch.manual_seed(1)
    module, data = kind(config), TranslationDataModule(config)
    trainer = pl.Trainer(**QUIET | {"logger": False, "num_sanity_val_steps": 0} | options)
    trainer.fit(module, datamodule=data, ckpt_path=ckpt_path)
    return trainer, module, data


def test_a_stock_trainer_logs_validates_and_saves_a_checkpoint_that_loads():
    trainer, module, data = fitted(
        max_steps=7,
        logger=CSVLogger("logs"),
        log_every_n_steps=1,
        callbacks=[EarlyStopping("dev/ppl")],
        num_sanity_val_steps=2,
        enable_progress_bar=True,
    )
    logged = pd.read_csv("logs/lightning_logs/version_0/metrics.csv").groupby("step").first()
    schedule = [learning_rate(step, 32, module.config.train) for step in range(1, 8)]
    assert logged["train/lr"].tolist() == pytest.approx(schedule)
    assert logged["train/loss"].between(5, 9).all()
    assert logged["dev/ppl"].dropna().index.tolist() == [3, 6]

    loaded = TranslationModule.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert loaded.config == module.config
    (scores,) = pl.Trainer(**QUIET, logger=False).validate(loaded, datamodule=data)
    dev = data.corpus.held_out["dev"]
    assert scores == {"dev/ppl": pytest.approx(perplexity(module.model, dev))}
    assert scores["dev/ppl"] == pytest.approx(logged["dev/ppl"][6])
    predicted = [*itertools.chain(*trainer.predict(loaded, datamodule=data))]
    assert predicted == module.translate(dev.source_lines)
    assert len(set(predicted)) > 1


def test_the_constructor_leaves_the_seed_to_its_caller():
    config = load_config("toy", SMALL)
    first, second = (TranslationModule(config).model.embedding.weight for _ in range(2))
    assert not torch.equal(first, second)


def test_forward_gives_the_logits_of_the_loss():
    config = load_config("toy", SMALL)
    module, batch = (
        TranslationModule(config),
        next(iter(TranslationDataModule(config).train_dataloader())),
    )
    logits = module(batch.source, batch.target)
    right = torch.nn.functional.cross_entropy(logits, batch.target.ids, label_smoothing=0.1)
    torch.testing.assert_close(module.loss(batch), right)


def test_translate_takes_a_list_and_keeps_blanks():
    module = TranslationModule(load_config("toy", SMALL))
    assert module.translate([]) == []
    assert module.translate(["", "the dog sleeps"])[0] == ""
    with pytest.raises(UserError, match="a list of sentences"):
        module.translate("the dog sleeps")


def test_weights_are_not_used_with_another_vocabulary():
    path = fitted(max_steps=1)[0].checkpoint_callback.best_model_path
    torch.save(torch.load(path) | {"vocabulary": "another"}, path)
    with pytest.raises(UserError, match="not the one that this run was trained with"):
        TranslationModule.load_from_checkpoint(path).translate(["the dog sleeps"])


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"gradient_clip_val": 0.01}, torch.linalg.vector_norm),
        ({"gradient_clip_val": 0.01, "precision": "bf16-mixed"}, torch.linalg.vector_norm),
        ({"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}, torch.max),
    ],
)
def test_the_trainer_clips_gradients(options, size):
    sizes = []

    def look(_, module, *__):
        sizes.append(size(torch.cat([w.grad.flatten() for w in module.parameters()])).item())

    fitted(max_steps=2, callbacks=[LambdaCallback(on_train_batch_end=look)], **options)
    assert sizes == pytest.approx([0.01] * 2, rel=1e-3)


def test_clipping_under_loss_scaling_acts_on_the_true_gradient():
    def loss(**options):
        scaling = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))
        trainer = fitted(max_steps=3, plugins=[scaling], limit_val_batches=0, **options)[0]
        return trainer.callback_metrics["train/loss"]

    assert loss(gradient_clip_val=100) == loss()


class OwnStep(TranslationModule):
    def __init__(self, config):
        super().__init__(config)
        self.save_hyperparameters()

    def on_train_batch_start(self, batch, batch_idx):
        pass

    def training_step(self, batch, batch_idx):
        return self.loss(batch)


class OwnOptimiser(TranslationModule):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.125)


def test_a_subclass_may_override_the_usual_hooks():
    path = fitted(kind=OwnStep)[0].checkpoint_callback.best_model_path
    loaded, stock = OwnStep.load_from_checkpoint(path), fitted()[1]
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert fitted(kind=OwnOptimiser, max_steps=1)[0].callback_metrics["train/lr"] == 0.125


def test_data_in_another_vocabulary_is_refused():
    module = TranslationModule(load_config("toy", SMALL))
    other = TranslationDataModule(load_config("toy", SMALL | {"data.vocab_size": 100}))
    for stage in ("fit", "validate"):
        with pytest.raises(UserError, match="vocabulary is not the model's"):
            getattr(pl.Trainer(**QUIET, logger=False), stage)(module, datamodule=other)


@pytest.mark.parametrize("options", [{"val_check_interval": 5}, {"overfit_batches": 1}])
def test_an_option_that_would_be_ignored_is_refused(options):
    with pytest.raises(UserError, match=next(iter(options))):
        fitted(**options)


@pytest.mark.parametrize("kind", [TranslationModule, TranslationDataModule])
def test_a_config_may_be_a_name_or_a_dict_and_is_checked(kind):
    assert kind("toy").config == load_config("toy")
    with pytest.raises(UserError, match="does not divide"):
        kind({"model": {"heads": 7}})


def test_without_max_steps_the_config_ends_the_training_and_with_more_the_cooldown_waits():
    assert fitted()[0].global_step == 8
    assert fitted(min_steps=9, max_epochs=50)[0].global_step == 9
    trainer, module, _ = fitted(max_steps=12)
    longer = module.config.train.model_copy(update={"steps": 12})
    assert trainer.global_step == 12
    assert module.learning_rate(12) == learning_rate(12, 32, longer) > 0


@pytest.mark.parametrize("step", [3, 4])
def test_lightnings_own_checkpoints_resume_at_the_same_place_in_the_data(step):
    saving = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = fitted(callbacks=[saving], accumulate_grad_batches=2)[1]
    resumed = fitted(ckpt_path=f"saved/step={step}.ckpt", accumulate_grad_batches=2)[1]
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_loader_without_a_trainer_goes_on_through_the_data():
    loader = TranslationDataModule(load_config("toy", SMALL)).train_dataloader()
    batches = [batch.source.ids.tolist() for _ in range(3) for batch in loader]
    assert len(batches) == len({*map(tuple, batches)}) == 8


DDP_SCRIPT = """
import json, sys
import pytorch_lightning as pl
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from ablations import TranslationDataModule, TranslationModule, load_config

config = load_config("toy", json.loads(sys.argv[1]))
callbacks = [EarlyStopping("dev/ppl"), ModelCheckpoint(monitor="dev/ppl")]
trainer = pl.Trainer(
    max_steps=8, logger=CSVLogger("logs"), callbacks=callbacks, accumulate_grad_batches=2,
    strategy="ddp", devices=2, accelerator="cpu", enable_progress_bar=False,
)
pl.seed_everything(1)
trainer.fit(TranslationModule(config), datamodule=TranslationDataModule(config))
if trainer.is_global_zero:
    open("best", "w").write(trainer.checkpoint_callback.best_model_path)
"""


@pytest.mark.slow
def test_lightnings_ddp_on_two_processes_trains_what_one_does():
    changes = {"train.warmup": 20}
    Path("script.py").write_text(DDP_SCRIPT)
    subprocess.run([sys.executable, "script.py", json.dumps(SMALL | changes)], check=True)
    trainer, _, data = fitted(changes)
    logged = pd.read_csv("logs/lightning_logs/version_0/metrics.csv").iloc[-1]
    for name in ("train/loss", "dev/ppl"):
        assert logged[name] == pytest.approx(trainer.callback_metrics[name].item(), rel=1e-4)
    loaded = TranslationModule.load_from_checkpoint(Path("best").read_text())
    assert perplexity(loaded.model, data.corpus.held_out["dev"]) == pytest.approx(logged["dev/ppl"])


@pytest.mark.slow
def test_compiled_steps_equal_eager_ones_and_few_graphs_serve_every_shape(monkeypatch):
    """This traces the CUDA path's code on the CPU."""
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    monkeypatch.setattr(fused_attention, "SHORT", 0)
    monkeypatch.setenv("ABLATIONS_KERNELS", "0")
    config = load_config("toy", {"model.layers": 2, "model.dropout": 0, "model.norm": "post"})
    compiled, eager = modules = TranslationModule(config), TranslationModule(config)
    compiled.load_state_dict(eager.state_dict())
    compiled.compile_layers()
    for batch in itertools.islice(TranslationDataModule(config).train_dataloader(), 8):
        losses = [module.loss(batch) for module in modules]
        results = (
            [loss, *torch.autograd.grad(loss, list(module.parameters()))]
            for loss, module in zip(losses, modules, strict=True)
        )
        assert_near(*results, 1e-3)
    assert 3 <= counter.frame_count <= 6
