"""The manual's commands are ones that the product takes, and its sweeps can be planned."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import typer

from ablations.cli.app import app
from ablations.config.changes import split_arguments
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


def as_make_runs_it(line):
    command = [*shlex.split(line), "--dry-run", "--file", ROOT / "Makefile", "BIN=.", "INSTALLED="]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return printed.replace("\\\n", "").replace("./ablations", "ablations")


@pytest.mark.parametrize("line", sorted(LINES))
def test_a_command_of_the_manual_is_understood(line, workdir, monkeypatch):
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("results", "runs"))
    Path("mine.yaml").write_text("extends: toy")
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
