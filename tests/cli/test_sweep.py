"""The real `make sweep` path, on `toy` with a model that trains in a second."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import optuna
import pandas as pd
import pytest
import torch
from commands import write_tiny
from optuna.storages.journal import JournalFileBackend, JournalStorage

import ablations
from ablations.data.toy.grammar import generate
from ablations.store.records import Study

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.xdist_group("one sweep")


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)


def cli(*arguments):
    return run(sys.executable, "-m", "ablations", *arguments)


def make(*arguments):
    """Run the repository's Makefile, with this environment in place of the one it would install."""
    variables = [f"BIN={Path(sys.executable).parent}", "INSTALLED="]
    return run("make", "--no-print-directory", "--file", ROOT / "Makefile", *variables, *arguments)


def sweep(*arguments):
    return make("sweep", "SWEEP=heads", "CONFIG=tiny", "SEEDS=2", "JOBS=2", *arguments)


class First(NamedTuple):
    folder: Path
    output: subprocess.CompletedProcess


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    write_tiny(folder=folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        output = sweep()
    assert output.returncode == 0, output.stderr
    return First(folder, output)


@pytest.fixture
def study(first, workdir):
    """Copy the finished sweep into the working directory."""
    shutil.copytree(first.folder, workdir, dirs_exist_ok=True, symlinks=True)
    return Study("tiny")


def base_record(study):
    return next(r for r in study.records().values() if r.config == study.base().config.resolved())


def stamps(study):
    paths = [*study.results.glob("records/*"), *study.runs.glob("*/*.ckpt")]
    return {path: path.stat().st_mtime_ns for path in paths}


def test_a_table_follows_each_round_and_is_written(first, study):
    assert first.output.stdout.count('"tiny", on the dev set of toy (synthetic)') == 2
    assert first.output.stdout.splitlines()[-1].startswith("The paper  ")  # the answer comes last
    table = pd.read_csv(study.results / "table3.csv")
    assert table.heads.tolist() == [8, 1, 4, 16, 32]
    assert table.seeds.tolist() == [2] * 5
    assert table.paper_bleu.tolist() == [25.8, 24.9, 25.5, 25.8, 25.4]
    assert (table.bleu_sd > 0).all()
    assert (table.ppl < 300).all()  # guessing among the pieces gives 1,000
    assert f"{table.bleu[4]:.2f} ± {table.bleu_sd[4]:.2f}" in first.output.stdout


def assert_sacrebleu_agrees(study, split):
    record = base_record(study)
    Path("reference").write_text("".join(f"{german}\n" for _, german in generate()[split]), "utf-8")
    arguments = ["reference", "-i", study.runs / record.id / f"{split}.hyp", "-m", "bleu", "chrf"]
    bleu, chrf = json.loads(run(sys.executable, "-m", "sacrebleu", *arguments, "-w", "6").stdout)
    assert record.metrics[f"{split}_bleu"] == pytest.approx(bleu["score"], abs=1e-6)
    assert record.metrics[f"{split}_chrf"] == pytest.approx(chrf["score"], abs=1e-6)
    assert record.signature == bleu["signature"]
    assert bleu["score"] > 0


def test_our_scores_are_the_sacrebleu_commands(study):
    assert_sacrebleu_agrees(study, "dev")


@pytest.mark.slow
def test_test_scores_that_are_asked_for_later_come_from_the_weights_at_hand(no_wandb, workdir):
    write_tiny("{model.heads: {value: 4}}")
    study, command = Study("tiny"), ["SWEEP=mine", "SEEDS=1"]
    assert sweep(*command).returncode == 0
    before = {path: path.stat().st_mtime_ns for path in study.runs.glob("*/*.ckpt")}
    assert "data.test=true" in make("tables", "ARGS=--split test").stderr
    assert sweep(*command, "ARGS=data.test=true").returncode == 0
    assert before == {path: path.stat().st_mtime_ns for path in study.runs.glob("*/*.ckpt")}
    assert ablations.table3("tiny", split="test").seeds.tolist() == [1, 1]
    assert "test_bleu" not in ablations.load_results("tiny")
    assert_sacrebleu_agrees(study, "test")


def test_the_sentence_statistics_give_the_records_scores(study):
    table = ablations.table3("tiny")
    assert table.delta_bleu[1:].tolist() == pytest.approx((table.bleu - table.bleu[0])[1:].tolist())
    assert table.delta_ppl[1:].tolist() == pytest.approx(
        (table.ppl - table.ppl[0])[1:].tolist(), abs=1e-4
    )


def imported_by(done):
    """Return the modules that a command imported under PYTHONPROFILEIMPORTTIME."""
    assert done.returncode == 0
    return {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_the_same_command_trains_nothing_and_imports_no_torch(study):
    before, again = stamps(study), sweep("ARGS=--json", "PYTHONPROFILEIMPORTTIME=1")
    assert imported_by(again) & {"pandas", "torch"} == {"pandas"}
    assert [run["state"] for run in json.loads(again.stdout)["runs"]] == ["done"] * 10
    assert stamps(study) == before


@pytest.mark.parametrize("command", ["--help", "train --config=tiny"])
def test_help_and_a_lone_run_do_not_wait_for_pandas(study, command, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    assert imported_by(cli(*command.split())) & {"pandas", "torch", "typer"} == {"typer"}


def test_make_tables_needs_only_the_results_and_no_torch(study):
    tables = {path: path.read_bytes() for path in study.results.glob("table3.*")}
    for path in tables:
        path.unlink()
    shutil.rmtree("runs")
    shutil.rmtree("configs")
    done = make("tables", "PYTHONPROFILEIMPORTTIME=1")
    assert imported_by(done) & {"pandas", "torch"} == {"pandas"}
    assert len(tables) == 3
    assert {path: path.read_bytes() for path in tables} == tables


def test_results_name_no_path_of_this_machine(first, study):
    for path in study.results.rglob("*.json"):
        for private in (first.folder, ROOT, os.environ["ABLATIONS_CACHE"]):
            assert str(private) not in path.read_text()


@pytest.mark.parametrize("cut_off", [False, True])
def test_optuna_has_a_trial_for_each_run(study, cut_off):
    if cut_off:
        journal = study.runs / "optuna.journal"
        journal.write_bytes(journal.read_bytes()[:-40] + b"\n{}\n")
        assert "optuna.journal is damaged" in sweep().stderr
    storage = JournalStorage(JournalFileBackend(str(study.runs / "optuna.journal")))
    trials = optuna.load_study(study_name=None, storage=storage).trials
    ours = [
        (r.config.seed, r.config.model.heads, r.metrics["dev_bleu"])
        for r in study.records().values()
    ]
    assert sorted(
        (t.params["seed"], int(t.params["model.heads"]), t.value) for t in trials
    ) == sorted(ours)


def test_each_run_logs_to_wandb_offline(first, study):
    assert len(list(study.runs.glob("*/wandb/offline-run-*/*.wandb"))) == 10
    assert "wandb sync runs/tiny/" in first.output.stderr


def test_a_lost_run_comes_back_the_same_and_a_decode_variant_shares_its_weights(no_wandb, study):
    record = base_record(study)
    path = study.runs / record.id / "weights.ckpt"
    weights = torch.load(path)["state_dict"]
    (study.results / "records" / f"{record.id}.json").unlink()
    path.write_bytes(path.read_bytes()[:999])
    Path("greedy.yaml").write_text("method: grid\nparameters: {decode.beam: {value: 1}}")
    table = ablations.sweep(["heads", "greedy.yaml"], "tiny", seeds=2).set_index("variant")
    assert base_record(study).metrics["dev_bleu"] == record.metrics["dev_bleu"]
    assert all(torch.equal(x, weights[name]) for name, x in torch.load(path)["state_dict"].items())
    files = [path.resolve(strict=True) for path in study.runs.glob("*/weights.ckpt")]
    assert (len(files), len(set(files))) == (12, 10)
    assert table.ppl["beam=1"] == table.ppl["base"]
    assert table.bleu["beam=1"] != table.bleu["base"]
    assert table.delta_bleu["beam=1"] == pytest.approx(table.bleu["beam=1"] - table.bleu["base"])


def test_a_record_is_not_trained_again_just_for_its_test_scores(study):
    shutil.rmtree("runs")
    with pytest.raises(ablations.UserError, match=r"weights.ckpt is absent"):
        ablations.sweep("heads", "tiny", {"data.test": True})


@pytest.mark.gpu
def test_runs_share_a_gpu(study):
    assert len(study.records()) == 10
    assert {r.provenance["hardware"] for r in study.records().values()} == {
        torch.cuda.get_device_name()
    }


def test_train_and_trial_find_the_sweeps_runs(study, monkeypatch):
    record = json.loads(
        cli("train", "--config", "tiny", "model.heads=4", "seed=2", "--json").stdout
    )
    assert record == study.records()[record["id"]].model_dump()
    assert record == ablations.train(
        ablations.load_config("tiny"), {"model.heads": "x1/2", "seed": 2}
    )
    monkeypatch.setenv("ABLATIONS_CONFIG", "tiny")
    assert record["id"] in cli("trial", '{"model.heads": 4, "seed": 2}').stdout
    assert len(study.records()) == 10


@pytest.mark.slow
def test_two_commands_at_once_train_each_run_once(workdir):
    write_tiny()
    study = Study("tiny")
    command = [sys.executable, "-m", "ablations", "sweep", "dropout", "--config=tiny", "--seeds=1"]
    both = [
        subprocess.Popen([*command, "--jobs=1"], stdout=subprocess.PIPE, text=True) for _ in "ab"
    ]
    tables = [process.communicate()[0] for process in both]
    assert [process.returncode for process in both] == [0, 0]
    assert tables[0] == tables[1]
    assert len(study.records()) == len(list(study.runs.glob("*/wandb/offline-run-*"))) == 3


@pytest.mark.slow
def test_a_diverged_run_is_reported_and_stays_failed(no_wandb, workdir):
    write_tiny("{train.lr_scale: {value: 1e30}}")
    for trains in (True, False):
        done = cli("sweep", "mine", "--config", "tiny", "--seeds", "1")
        assert done.returncode == 1
        assert "lr_scale=1e+30 seed=1 diverged at step" in done.stderr
        assert ("runs to train" in done.stderr) == trains
        assert "1 diverged" in done.stdout


@pytest.mark.slow
def test_without_multi30k_the_default_says_so_and_runs_toy(no_wandb, workdir):
    shrink = "train.steps=2 model.layers=1 decode.max_extra=0 decode.beam=1"
    done = make("sweep", "SWEEP=positions", "SEEDS=1", "STUDY=it's mine", f"ARGS={shrink}")
    assert done.returncode == 0, done.stderr
    assert "Multi30k is not available" in done.stderr
    assert "ABLATIONS_MIRROR" in done.stderr
    assert "toy (synthetic)" in done.stdout
    assert [path.name for path in Path("results").iterdir()] == ["it's mine-toy"]


def test_the_version_is_the_packages():
    assert cli("--version").stdout == f"ablations {version('ablations')}\n"


@pytest.mark.slow
def test_a_dry_run_needs_no_corpus_and_writes_nothing(workdir):
    done = cli("sweep", "heads", "--dry-run")
    assert 'Study "quick": 15 runs of 5 variants; 15 waiting.' in done.stdout
    assert "606,208" in done.stdout
    assert "of disk. The time is from a probe" in done.stdout
    assert not list(workdir.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("haeds", 'unknown sweep "haeds"; did you mean "heads"?'),
        ("heads model.dropuot=0", 'unknown key "model.dropuot"; did you mean "model.dropout"?'),
        ("heads model.d_model=48", 'heads.yaml:7: "model.heads" (32) does not divide'),
        ("heads --config quick", "cannot get multi30k/"),
        ("heads --config toy --study ../up", "cannot name a study"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(workdir, arguments, message):
    done = cli("sweep", *arguments.split())
    assert done.returncode == 2
    assert done.stderr.startswith("error: ")
    assert message in done.stderr
    assert not list(workdir.iterdir())
