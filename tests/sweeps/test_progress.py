import io
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from rich.console import Console
from studies import planned

from ablations.sweeps import progress


@pytest.mark.parametrize(("trained", "left"), [(0, "70 s"), (1, "50 s")])
def test_runs_that_only_decode_again_add_no_time(workdir, monkeypatch, trained, left):
    """Four sets of weights, each decoded twice. Half of the first took 10 s."""
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", -1)
    grid = "{model.heads: {values: [1, 8]}, decode.beam: {values: [1, 4]}}"
    Path("beams.yaml").write_text(f"method: grid\nparameters: {grid}\n")
    plan, lines = planned("beams.yaml", config="multi30k", seeds=2), io.StringIO()
    first, *others = {job.weights_id: job for job in plan.jobs}.values()
    assert (len(plan.jobs), len(others)) == (8, 3)
    for job in others[:trained]:
        job.weights.parent.mkdir(parents=True)
        job.weights.touch()
    first.folder.mkdir(parents=True)
    point = {"step": 1500, "seconds": 10, "train_loss": 3}
    (first.folder / "progress.json").write_text(json.dumps(point))
    executor = SimpleNamespace(width=1, place="here", running=[first])
    progress.SweepProgress(Console(file=lines), plan, plan.jobs, executor).update()
    assert f"0/8 done, about {left} left" in lines.getvalue()
