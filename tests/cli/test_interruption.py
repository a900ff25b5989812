import contextlib
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

SWEEP = [sys.executable, "-m", "ablations", "sweep", "one.yaml", "--config=toy", "--study=s"]
SWEEP += ["--seeds=1", "--accelerator=cpu", "model.layers=1", "train.batch_tokens=50"]
SWEEP += ["train.steps=1000000"]


def start_and_reach(step):
    """A sweep whose one run has got past `step`, all of its processes, and the first step seen."""
    for old in Path().glob("runs/s/*/progress.json"):
        old.unlink()
    sweep = subprocess.Popen(SWEEP, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    while sweep.poll() is None:
        for path in Path().glob("runs/s/*/progress.json"):
            if (seen := json.loads(path.read_text())["step"]) >= step:
                return sweep, psutil.Process(sweep.pid).children(recursive=True), seen
        time.sleep(0.02)
    raise AssertionError(sweep.communicate())


def assert_all_end(processes):
    for _ in range(300):
        living = []
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                living += [process] if process.status() != psutil.STATUS_ZOMBIE else []
        if not living:
            return
        time.sleep(0.1)
    for process in living:
        process.kill()
    raise AssertionError(f"left behind: {living}")


def test_a_run_outlives_each_way_of_ending_its_command(workdir):
    Path("one.yaml").write_text("method: grid\nparameters: {model.heads: {value: 8}}")
    sweep, processes, reached = start_and_reach(200)
    sweep.terminate()
    table, messages = sweep.communicate()
    assert sweep.returncode == 130
    assert "1 missing" in table
    assert "The same command carries on" in messages
    assert "Traceback" not in messages
    assert_all_end(processes)

    sweep, processes, resumed_at = start_and_reach(0)
    assert resumed_at > reached
    sweep.kill()
    sweep.communicate()
    assert_all_end(processes)

    sweep, processes, resumed_again_at = start_and_reach(0)
    assert resumed_again_at > resumed_at
    (run,) = psutil.Process(sweep.pid).children()[0].children()
    run.send_signal(signal.SIGKILL)
    table, messages = sweep.communicate()
    assert sweep.returncode == 1
    assert "1 crashed" in table
    assert "its process was killed" in messages
    assert_all_end(processes)
    assert list(Path().glob("runs/s/*/resume.ckpt"))
