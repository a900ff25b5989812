"""The manual's commands are ones that the product takes, and its sweeps can be planned."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import typer
from commands import run, write_tiny

from ablations.cli.app import app
from ablations.config.changes import read_config, split_arguments
from ablations.sweeps import requests

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LINES = {
    line.partition(" #")[0].strip()
    for page in PAGES
    for block in re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    for line in block.splitlines()
    if re.search(r"^make |(^|[|&] )ablations ", line)
}


def write_the_idea(page="docs/tutorial.md"):
    """Save the files that a page has its reader write, whose names head them."""
    page = (ROOT / page).read_text("utf-8")
    for text, name in re.findall(r"```\w+\n(# (\w+\.\w+)\n.*?)```", page, re.DOTALL):
        Path(name).write_text(text, "utf-8")


def as_make_runs_it(line):
    command = [*shlex.split(line), "--dry-run", "--file", ROOT / "Makefile", "BIN=.", "INSTALLED="]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return printed.replace("\\\n", "").replace("./ablations", "ablations")


@pytest.mark.parametrize("line", sorted(LINES))
def test_a_command_of_the_manual_is_understood(line, workdir, monkeypatch):
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("results", "runs"))
    Path("mine.yaml").write_text("extends: toy")
    write_the_idea()
    words = shlex.split(as_make_runs_it(line) if line.startswith("make ") else line)
    assert words
    if words[0] == "cd":
        monkeypatch.chdir(words[1])
    if "ablations" not in words:  # another of make's targets
        return
    name, *arguments = words[words.index("ablations") + 1 :]
    given = typer.main.get_command(app).commands[name].make_context(name, arguments).params
    if name == "sweep":
        names, changes = split_arguments(given["arguments"])
        chosen = given["config"], changes, given["study"], given["seeds"]
        plan = requests.sweeps(names, *chosen, needs_data=False)
        assert plan.jobs or plan.searches


def test_the_readmes_idea_is_a_row_with_a_layer_of_its_own(workdir):
    write_the_idea("README.md")
    plan = requests.sweeps(["idea.yaml"], "toy", {}, None, None, needs_data=False)
    assert len({job.config.model.feed_forward for job in plan.jobs}) == 2


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), name


def test_every_command_option_and_config_key_is_in_the_manual():
    words = set(re.findall(r"[\w-]+", " ".join(page.read_text("utf-8") for page in PAGES)))
    commands = typer.main.get_command(app).commands
    shown = {name: command for name, command in commands.items() if not command.hidden}
    options = {
        option.opts[0]
        for command in shown.values()
        for option in command.params
        if option.param_type_name == "option" and not option.hidden
    }
    keys = {key.rpartition(".")[2] for key in read_config("paper").flat()}
    assert not {*shown, *options, *keys} - words


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.slow
def test_the_example_of_a_stock_trainer_runs(workdir):
    (example,) = (block for block in python_blocks("docs/python.md") if "pl.Trainer" in block)
    exec(example, names := {})
    assert names["trainer"].global_step == 100
    assert names["trainer"].callback_metrics["dev/ppl"] < 100  # guessing gives 1,000


@pytest.mark.slow
def test_the_tutorial_leads_from_an_idea_to_a_table(workdir, no_wandb):
    write_the_idea()
    write_tiny()
    Path("configs/tiny.yaml").rename("configs/quick.yaml")  # in place of the shipped one
    page = (ROOT / "docs/tutorial.md").read_text("utf-8")
    for line in re.findall(r"```sh\nablations (.*?)\n```", page):
        run(*shlex.split(line))
    assert pd.read_csv("results/quick/table3.csv").verdict[1:].notna().tolist() == [True, True]
    assert Path("idea.tex").read_text().count(r"\verdict{") == 2
    assert "+ ReLU squared" in Path("idea.tex").read_text()


@pytest.mark.slow
def test_the_worked_factor_takes_one_key_and_one_edit(workdir):
    for folder in ("src", "configs", "sweeps"):
        shutil.copytree(ROOT / folder, folder, ignore=shutil.ignore_patterns("__pycache__"))
    key, edit = (block.strip() for block in python_blocks("docs/architecture.md"))
    for name, old, new in (
        ("config/schema.py", key.replace(', "silu"', ""), key),
        ("model/transformer.py", '"gelu": nn.GELU,', f'"gelu": nn.GELU, {edit}'),
    ):
        path = Path("src/ablations", name)
        path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
    write_tiny("{model.activation: {values: [relu, silu]}}")
    edited = os.environ | {"PYTHONPATH": str(workdir / "src"), "WANDB_MODE": "disabled"}
    arguments = "sweep", "mine", "--config=tiny", "--seeds=1", "model.dropout=0", "--study=s"
    _, messages = run(*arguments, env=edited)
    table = pd.read_csv("results/s/table3.csv")
    assert table.variant.tolist() == ["base", "activation=silu"]
    assert 1e-3 < abs(table.ppl[1] / table.ppl[0] - 1) < 0.2
    assert 'the fast forms do not know "activation"' in messages
