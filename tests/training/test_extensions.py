"""A user's callbacks and loggers, in the processes of real runs."""

import os
import threading
from pathlib import Path

import pandas as pd
import pytest
import pytorch_lightning as pl
from commands import run, write_tiny
from pytorch_lightning.callbacks import LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ablations
from ablations.store.records import Study

OWN_LOGGER = """
from pytorch_lightning.loggers import CSVLogger

class Mine(CSVLogger):
    def __init__(self, save_dir):
        super().__init__(save_dir, name="mine")

class Needy(CSVLogger):
    def __init__(self, token):
        pass
"""


@pytest.fixture(autouse=True)
def _tiny(workdir, monkeypatch):
    write_tiny()
    Path("own_logger.py").write_text(OWN_LOGGER)
    monkeypatch.setenv("WANDB_MODE", "disabled")


class CountSteps(pl.Callback):
    def __init__(self):
        self.steps = 0

    def on_train_batch_end(self, *_):
        self.steps += 1

    def on_train_end(self, trainer, module):
        Path(f"seed{module.config.seed}").write_text(f"{self.steps} {os.getpid()}")


@pytest.mark.slow
def test_each_run_of_a_sweep_gets_its_own_callbacks_and_its_module_can_be_loaded():
    callbacks = [CountSteps(), LearningRateMonitor(), ModelCheckpoint(monitor="dev/ppl")]
    ablations.sweep("mine", "tiny", seeds=2, jobs=1, callbacks=callbacks, logger=CSVLogger("logs"))
    steps, processes = zip(*(Path(f"seed{n}").read_text().split() for n in (1, 2)), strict=True)
    assert steps == ("40", "40")
    assert len({*processes, str(os.getpid())}) == 3
    logged = pd.read_csv("logs/lightning_logs/version_1/metrics.csv").groupby("step").first()
    assert logged["lr-AdamW"][24] == pytest.approx(logged["train/lr"][24])

    module = ablations.load_model("tiny", seed=2)
    (record,) = (each for each in Study("tiny").records().values() if each.config.seed == 2)
    sources, translations = (
        Path("runs/tiny", record.id, name).read_text("utf-8").split("\n")[:-1]
        for name in ("dev.src", "dev.hyp")
    )
    assert not module.training
    assert module.translate(sources) == translations
    assert ablations.load_model("tiny").config.seed == 1
    with pytest.raises(ablations.UserError, match="base has no run with seed=3"):
        ablations.load_model("tiny", seed=3)
    (best,) = Path("logs").glob("*/version_1/checkpoints/*.ckpt")
    assert ablations.TranslationModule.load_from_checkpoint(best).translate(sources) == translations


@pytest.mark.slow
def test_named_loggers_get_the_records_curve_and_scores():
    loggers = (f"--logger={name}" for name in ("csv", "tensorboard", "own_logger:Mine"))
    run("train", "--config=tiny", *loggers)
    (record,) = Study("tiny").records().values()
    folder = Path("runs/tiny", record.id)
    for name in ("csv", "mine"):
        logged = pd.read_csv(folder / name / "version_0/metrics.csv").groupby("step").first()
        assert logged["train/loss"].dropna().index.tolist() == [19, 24, 39]
        for point in record.curve:
            ours = logged.loc[point["step"] - 1, ["train/loss", "dev/ppl", "tokens"]].tolist()
            assert ours == pytest.approx([point["train_loss"], point["dev_ppl"], point["tokens"]])
        assert logged["dev/bleu"][39] == pytest.approx(record.metrics["dev_bleu"])
    events = EventAccumulator(str(folder / "tensorboard/base_seed=1")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [19, 24, 39]
    assert events.Scalars("dev/chrf")[0].value == pytest.approx(record.metrics["dev_chrf"])


class HoldsALock(pl.Callback):
    def __init__(self):
        self.lock = threading.Lock()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logger": "cvs"}, 'unknown logger "cvs"; did you mean "csv"'),
        ({"logger": "own_logger:Needy"}, "built with `save_dir` at most"),
        ({"logger": "pathlib:Path"}, "subclass of pytorch_lightning's Logger"),
        ({"logger": [CountSteps()]}, "no instance of pytorch_lightning.loggers.Logger"),
        ({"callbacks": [CountSteps]}, "no instance of pytorch_lightning.Callback"),
        ({"callbacks": [HoldsALock()]}, "pickled for each run's process"),
    ],
)
def test_what_cannot_work_is_refused_before_any_training(options, message):
    with pytest.raises(ablations.UserError, match=message):
        ablations.train("tiny", **options)
    assert not Path("results").exists()
