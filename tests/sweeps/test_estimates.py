import pytest
from studies import add_record, planned

from ablations.launch.options import Options
from ablations.model.transformer import count_parameters
from ablations.sweeps.estimates import estimate

pytestmark = pytest.mark.usefixtures("workdir")


def with_base_done(*sweeps):
    """Base's first seed took a second."""
    plan = planned("heads", *sweeps, config="multi30k", seeds=2)
    plan.save()
    add_record(
        plan, plan.jobs[0], metrics={"train_seconds": 0.75, "score_seconds": 0.25, "test_bleu": 1}
    )
    return plan


def test_finished_runs_give_the_time_of_the_rest():
    plan = with_base_done()
    alone, three = (estimate(plan, Options(jobs=jobs, accelerator="cpu")) for jobs in (1, 3))
    assert (alone.runs, alone.seconds, three.seconds) == pytest.approx((9, 9, 3))
    weights = 4 * count_parameters(plan.base.config.model, 4000)
    assert 9 * weights < alone.disk_bytes < 18 * weights


def test_a_search_counts_its_undrawn_points_and_a_longer_run_takes_longer():
    options = Options(jobs=1, accelerator="cpu")
    assert estimate(with_base_done("search"), options).runs == 9 + 20 * 2
    # big has twice the width and three times the steps: between 6 and 12 times the work.
    assert 9 + 2 * 6 < estimate(with_base_done("big"), options).seconds < 9 + 2 * 12
