"""The package as users get it: from a wheel or a repository, and in a script or a notebook."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pandas as pd
import pytest
from corpora import TINY, sentences, write_tsv

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PIP = ["-m", "pip", "--quiet", "--no-cache-dir", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
PROGRAM = """
import ablations

config = ablations.load_config("mine.yaml", {"model.heads": 1})
table = ablations.sweep("two.yaml", config, study="s", seeds=1, jobs=1)
record = ablations.train(config, {"model.heads": 2}, study="s")
assert record["id"] in set(ablations.load_results("s").id)
assert table.variant.tolist() == ablations.table3("s").variant.tolist() == ["base", "heads=2"]
print("scored", table.bleu.count())
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(params=["wheel", "git"])
def installed(request, tmp_path_factory, monkeypatch):
    """Return the `bin` of a new environment, which borrows every library but this package."""
    folder = tmp_path_factory.mktemp("installed")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    if request.param == "wheel":
        run(sys.executable, *PIP, "wheel", *OFFLINE, "--wheel-dir", folder, ROOT)
        (source,) = folder.glob("*.whl")
    elif shutil.which("git") and (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    venv.create(folder / "venv", symlinks=True)
    (libraries,) = folder.glob("venv/lib/python*/site-packages")
    # Python does not follow the .pth files in a folder named so, such as an editable install's.
    (libraries / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "venv/bin/python"
    run(python, *PIP, "install", *OFFLINE, "--ignore-installed", source, cwd=folder)
    found = run(python, "-c", "import ablations; print(ablations.__file__)", cwd=folder)
    assert Path(found.strip()).parent == libraries / "ablations"
    if request.param == "wheel":
        assert _files(ROOT / "src/ablations") <= _files(libraries / "ablations")
    return python.parent


def _files(folder):
    paths = (path for path in folder.rglob("*.*") if path.suffix != ".pyc")
    return {path.relative_to(folder) for path in paths}


def test_an_installed_copy_sweeps_in_an_empty_folder_and_writes_its_files(installed, workdir):
    small = ["train.steps=2", "model.layers=1", "data.vocab_size=100", "decode.beam=1"]
    small += ["decode.max_extra=0", "--seeds=1", "--jobs=1"]
    environment = os.environ | {"WANDB_MODE": "disabled"}
    run(installed / "ablations", "sweep", "heads", *small, env=environment)
    (table,) = workdir.glob("results/*/table3.csv")
    assert sorted(pd.read_csv(table).dropna(subset="bleu").heads) == [1, 4, 8, 16, 32]
    run(installed / "ablations", "init")
    for name in ("configs/paper.yaml", "sweeps/heads.yaml"):
        assert Path(name).stat().st_size > 100


@pytest.fixture
def project(workdir, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    write_tsv("a.tsv", sentences())
    Path("mine.yaml").write_text(f"{TINY}data.train: a.tsv\n")
    Path("two.yaml").write_text("method: grid\nparameters: {model.heads: {values: [1, 2]}}\n")


def test_a_script_needs_no_main_guard(project):
    Path("script.py").write_text(f"open('started', 'a').write('x')\n{PROGRAM}")
    assert run(sys.executable, "script.py") == "scored 2\n"
    assert Path("started").read_text() == "x"


def test_a_notebook_sweeps(project, workdir, monkeypatch):
    pytest.importorskip("ipykernel")
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    for name in ("JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(workdir / "jupyter"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    cells = [nbformat.v4.new_code_cell(code) for code in (PROGRAM, "table")]
    notebook = nbclient.execute(nbformat.v4.new_notebook(cells=cells), timeout=300)
    said = "".join(output.get("text", "") for output in notebook.cells[0].outputs)
    assert "scored 2" in said
    assert "heads=2" in notebook.cells[1].outputs[0]["data"]["text/html"]
