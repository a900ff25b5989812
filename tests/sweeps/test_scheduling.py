import pytest
from studies import planned

from ablations.sweeps.scheduling import longest_first

pytestmark = pytest.mark.usefixtures("workdir")


def test_the_last_seeds_longest_runs_go_first():
    jobs = longest_first(planned("d_model", seeds=2).jobs)
    order = [(job.config.seed, job.config.model.d_model) for job in jobs]
    assert order == [(1, 64), (1, 32), (1, 128), (2, 128), (2, 64), (2, 32)]
