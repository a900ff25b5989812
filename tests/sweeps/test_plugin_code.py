"""A plug-in's code is part of a run's id, and its free keys are swept like any other."""

from pathlib import Path

import pytest
from commands import run, write_tiny
from studies import add_record, planned

import ablations
from ablations import UserError
from ablations.config.identity import run_id
from ablations.config.sources import check_code, read_code
from ablations.store.records import Study
from ablations.sweeps import requests, states

LAYER = "idea:Idea"
IDEA = '''\
from torch import nn
import helper


class Idea(nn.Module):
    """An idea."""

    def __init__(self, config, gain=1, alpha=0):
        super().__init__()
        self.linear, self.gain = nn.Linear(config.d_model, config.d_model), gain

    def forward(self, x, mask=None):
        return helper.SIGN * self.gain * self.linear(x)
'''


@pytest.fixture(autouse=True)
def _idea(workdir):
    Path("idea.py").write_text(IDEA)
    Path("helper.py").write_text("SIGN = 1\n")


def edit(name, old, new):
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new))


def grid(key="model.encoder_layer", **more):
    values = {f"extra.{name}": {"values": each} for name, each in more.items()}
    return {"name": "mine", "method": "grid", "parameters": {key: {"value": LAYER}} | values}


def train(sweep=None, **options):
    """Store made-up records of what is missing, and return the names of those runs."""
    plan = planned(sweep or grid(), **{"study": "s", "seeds": 1} | options)
    jobs = states.unfinished(plan, retry=False)
    plan.save()
    for job in jobs:
        add_record(plan, job)
    return [job.name.replace(f"encoder_layer={LAYER}", "idea") for job in jobs]


def seeds():
    return ablations.table3("s").seeds.tolist()


@pytest.mark.parametrize(
    "change", [("idea.py", "return helper", "return -helper"), ("helper.py", "1", "-1")]
)
def test_an_edit_trains_anew_and_undoing_it_finds_the_earlier_records(change):
    assert train() == ["base seed=1", "idea seed=1"]
    first = ablations.table3("s").bleu[1]
    edit(*change)
    assert seeds() == [1, 0]
    assert [job.outcome() is None for job in states.stored_jobs(Study("s"))] == [False, True]
    assert train(study="other") == ["idea seed=1"]
    assert train(seeds=2) == ["base seed=2", "idea seed=2"]
    assert (seeds(), len(ablations.load_results("s"))) == ([2, 2], 4)
    edit(change[0], change[2], change[1])
    assert (train(), seeds(), ablations.table3("s").bleu[1]) == ([], [2, 1], first)
    Path("idea.py").unlink()
    assert (train(), seeds()) == ([], [2, 1])


def test_comments_docstrings_layout_and_line_ends_are_no_edit():
    train()
    edit("idea.py", '"""An idea."""', "# A thought.\n")
    edit("idea.py", "self.linear(x)", "self.linear(\n    x,\n)")
    Path("helper.py").write_bytes(b"\xef\xbb\xbfSIGN=1  # up\r\n")
    assert train() == []


def test_a_class_with_a_version_is_known_by_that():
    edit("idea.py", '"""An idea."""', "version = 1")
    train()
    edit("helper.py", "1", "-1")
    assert (train(), seeds()) == ([], [1, 1])
    edit("idea.py", "version = 1", "version = 2")
    assert (train(seeds=2), seeds()) == (["idea seed=1", "base seed=2", "idea seed=2"], [2, 2])
    edit("idea.py", "version = 2", "version = 1")
    assert (train(), seeds()) == ([], [2, 1])


def test_a_run_refuses_code_that_was_edited_after_it_was_planned():
    job = planned(grid(), seeds=1).jobs[1]
    check_code(job.config, job.code)
    edit("helper.py", "1", "-1")
    with pytest.raises(UserError, match="has changed since this run was planned"):
        check_code(job.config, job.code)


def test_an_edit_makes_a_search_draw_afresh():
    search = grid(gain=[1, 2]) | {"method": "random"}
    (before,) = planned(search).searches
    assert planned(search).searches == [before]
    edit("helper.py", "1", "-1")
    assert planned(search).searches[0].version != before.version


def add_released(seed, finished):
    """Store a run as the first release did: with a hash of the file, and no code in its id."""
    plan = planned(grid(), study="s", seeds=seed)
    plan.base.plugins.clear()
    plan.base.first_seen.clear()
    plan.save()
    base, job = plan.jobs[-2:]
    add_record(plan, base)
    job = job.model_copy(update={"id": run_id(job.config, job.fingerprint), "code": {}})
    add_record(plan, job, provenance={"layer_source": read_code(LAYER).file, "finished": finished})


def test_released_records_count_while_their_file_matches_and_are_never_pooled_otherwise():
    add_released(1, "2020")
    edit("idea.py", "return helper", "return -helper")
    add_released(2, "2021")
    assert seeds() == [2, 1]
    Path("idea.py").rename("away.py")
    assert seeds() == [2, 1]
    Path("away.py").rename("idea.py")
    assert (train(seeds=2), seeds()) == (["idea seed=1"], [2, 2])
    edit("idea.py", "An idea", "A thought")
    assert (train(seeds=2), seeds()) == (["idea seed=2"], [2, 2])
    edit("idea.py", "A thought", "An idea")  # seed 2 is now stored twice
    assert (train(seeds=2), seeds()) == ([], [2, 2])


def test_a_released_record_goes_stale_with_a_module_that_its_file_imports():
    add_released(1, "2020")
    assert train(seeds=2) == ["base seed=2", "idea seed=2"]
    edit("helper.py", "1", "-1")
    assert seeds() == [2, 0]
    assert train(seeds=2) == ["idea seed=1", "idea seed=2"]
    edit("helper.py", "-1", "1")
    assert (train(seeds=2), seeds()) == ([], [2, 2])


def test_an_inherited_version_hides_no_edit():
    edit("idea.py", "class Idea(nn.Module):", "class Old(nn.Module): version = 1\nclass Idea(Old):")
    train()
    edit("helper.py", "1", "-1")
    assert train() == ["idea seed=1"]


def test_a_free_key_is_in_the_id_and_the_table_only_where_a_plug_in_names_it():
    sweep = grid("model.feed_forward", gain=[1, 2], alpha=[0.5])
    sweep["parameters"]["model.feed_forward"] = {"values": [None, LAYER]}
    train(sweep)
    table = ablations.table3("s")
    names = [f"feed_forward={LAYER} extra.alpha=0.5 gain={gain}" for gain in (1, 2)]
    assert table.variant.tolist() == ["base", *names]
    assert table["extra.gain"].fillna(0).tolist() == [0, 1, 2]
    assert planned(sweep).jobs[0].id == planned("heads").jobs[0].id


def test_a_free_key_of_the_base_reaches_the_variants_that_take_it():
    train(overrides=["extra.gain=3"])
    assert ablations.table3("s").variant.tolist() == ["base", f"encoder_layer={LAYER} gain=3"]
    assert seeds() == [1, 1]
    with pytest.raises(UserError, match=r"another base \(extra.gain was 3, now 4\)"):
        train(overrides=["extra.gain=4"])


def test_a_free_key_that_no_plug_in_names_is_refused():
    with pytest.raises(UserError, match=r'names "extra.gian"; did you mean "extra.gain"'):
        planned(grid(gian=[1, 2]))
    with pytest.raises(UserError, match=r'constructor names "extra.gain"'):
        planned("heads", overrides=["extra.gain=2"])
    with pytest.raises(UserError, match=r'constructor names "extra.gain"'):
        ablations.train("toy", {"extra.gain": 2})
    assert not Path("results").exists()


def test_an_installed_class_is_a_plug_in_too():
    sweep = {"design": "add_one", "changes": {"SGD": {"train.optimizer": "torch.optim:SGD"}}}
    plan = planned(sweep, overrides=["extra.momentum=0.9"], seeds=1)
    assert plan.jobs[1].variant == "optimizer=torch.optim:SGD momentum=0.9"
    assert plan.jobs[1].code == {"torch.optim:SGD": "version torch"}
    requests.preflight(plan, retry=False)


@pytest.mark.slow
def test_a_row_never_mixes_two_versions_of_the_code(no_wandb):
    write_tiny(f'{{model.encoder_layer: {{value: "{LAYER}"}}}}')
    run("sweep", "mine", "--config=tiny", "--study=s", "--seeds=1")
    before = ablations.load_results("s").set_index(["variant", "seed"]).dev_ppl
    edit("helper.py", "1", "-1")
    out, _ = run("sweep", "mine", "--config=tiny", "--study=s", "--seeds=2")
    after = ablations.load_results("s").set_index(["variant", "seed"]).dev_ppl
    assert (after[before.index] == before).to_dict() == {
        each: "base" in each for each in before.index
    }
    assert "Left out as stale" in out
    assert ablations.load_model("s", f"encoder_layer={LAYER}").translate(["A dog runs."])
