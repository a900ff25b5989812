"""`make gpu-check`, rehearsed on the CPU so that no GPU's time goes on its own faults."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the parts are forked")


@pytest.mark.slow
def test_every_part_adds_its_figures_to_the_file(tmp_path, no_wandb):
    (figures := tmp_path / "figures.txt").write_text("earlier figures\n")
    variables = f"BIN={Path(sys.executable).parent}", "INSTALLED="
    # Compiling for a CPU takes minutes, and a GPU uses no C kernels.
    switches = {"TORCH_COMPILE_DISABLE": "1", "ABLATIONS_KERNELS": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = ["make", "gpu-check", *variables, f"ARGS=--rehearse --output={figures}"]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | switches, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    text = figures.read_text("utf-8")
    assert text.startswith("earlier figures\n== rehearsal")
    assert text.count(" done\n") == 5
    for figure in ("skipped", "both eager", "both compiled", "matrix products", "runs an hour"):
        assert figure in text


@pytest.mark.slow
def test_the_environment_for_forking_is_set_before_torch_is_imported():
    program = """
import os, sys
def check(event, arguments):
    if event == "import" and arguments[0] == "torch":
        os._exit(0 if os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") else 1)
sys.addaudithook(check)
os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
import benchmarks.gpu_check
sys.exit(2)
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_part_that_fails_dies_or_hangs_is_reported_and_ends_nothing_else(monkeypatch, capfd):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.gpu_check import run_part

    assert not run_part("fails", lambda _: 1 / 0, None)
    assert not run_part("dies", lambda _: os._exit(3), None)
    assert not run_part("hangs", lambda _: time.sleep(600), None, seconds=0)
    text = capfd.readouterr().out
    for report in ("ZeroDivisionError", "FAILED with status 3", "ran out of time"):
        assert report in text
