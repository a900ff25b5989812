"""What a release offered must keep working, and mean the same. See `pins.py` for the files."""

import json
from pathlib import Path

import pins
import pytest
import ranks
from studies import planned

import ablations
from ablations.config.revisions import REVISIONS, undo
from ablations.data.prepared import prepare
from ablations.reports.metric_choice import choose_metric
from ablations.training.finished import module_of
from ablations.training.fit import fit
from ablations.training.hardware import Hardware
from ablations.training.scoring import perplexity

RELEASES = sorted(Path(__file__).parent.glob("released/pins-*"))
RUNS = [run for pinned in RELEASES for run in json.loads((pinned / "losses.json").read_text())]


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def released(request):
    return json.loads((request.param / "interface.json").read_text())


def test_exported_functions_take_the_same_arguments(released):
    assert set(released["exports"]) <= set(ablations.__all__)
    now = pins.signatures()
    # The default margin is the metric's own, which for BLEU is the released one.
    assert choose_metric().margin == 0.5
    now["table3"] = [[*each[:2], "0.5"] if each[0] == "margin" else each for each in now["table3"]]
    for name, parameters in released["signatures"].items():
        positional = [each for each in parameters if each[1] != "KEYWORD_ONLY"]
        assert now[name][: len(positional)] == positional
        assert all(each in now[name] for each in parameters)
        assert all("empty" not in each[2] for each in now[name] if each not in parameters)


def test_commands_take_the_same_options(released):
    now = pins.options()
    for command in ("tables", "compare"):
        now[command]["--margin"][0] = str(choose_metric().margin)
    for command in ("tables", "status", "dashboard", "pull"):  # their --study may now be repeated
        now[command]["--study"][2] = False
    for command, options in released["options"].items():
        assert {name: now[command].get(name) for name in options} == options


def test_config_keys_keep_their_defaults(released):
    assert released["defaults"].items() <= ablations.load_config("paper").flat().items()


def test_published_tables_keep_their_columns(released):
    def fixed(header):
        """A dotted key has a column only in a study that varies it."""
        return [column for column in header.split(",") if "." not in column]

    now = pins.columns()
    for name, header in released["columns"].items():
        then = fixed(header)
        assert fixed(now[f"results/reference/{Path(name).name}"])[: len(then)] == then, name


def test_the_shipped_sweeps_keep_their_run_ids(released, workdir):
    for config, ids in released["ids"].items():
        as_released = undo(ablations.load_config(config), REVISIONS)
        jobs = planned("all", "lr", config=as_released, seeds=1).jobs
        assert {job.variant: job.id for job in jobs} == ids


@pytest.mark.parametrize("run", RUNS, ids=lambda run: str([*run.values()][:-2]))
def test_a_seeded_run_has_the_same_losses(run, workdir, monkeypatch, request):
    """If this fails, the same id means another run: undo the change, or raise `RECIPE`."""
    if run["kernels"] == "1":
        request.getfixturevalue("kernels")
    monkeypatch.setenv("ABLATIONS_KERNELS", run["kernels"])
    config = pins.short_config(run["changes"])
    tolerance = 2e-2 if config.train.precision == "bf16" else 1e-4
    if "devices" in run:
        curve = ranks.train(config, run["devices"])[0]["curve"]
    else:
        data = prepare(config.data)
        hardware = Hardware.set_up(config, "cpu", 1)._replace(micro_tokens=run.get("micro_tokens"))
        weights = fit(config, data, hardware, Path("resume.ckpt"))
        curve, final = weights.curve, perplexity(module_of(weights).model, data.held_out["dev"])
        assert final == pytest.approx(run["final_ppl"], rel=tolerance)
    for point, pinned in zip(curve, run["curve"], strict=True):
        assert [point["train_loss"], point["dev_ppl"]] == pytest.approx(pinned, rel=tolerance)
