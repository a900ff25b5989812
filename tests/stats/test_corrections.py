import numpy as np
import pytest
from scipy import stats

from ablations.stats.corrections import dunnett, effective_looks, row_level

pytestmark = pytest.mark.filterwarnings("error")


def test_the_first_step_is_scipys_dunnett_test():
    rng = np.random.default_rng(0)
    control, *others = (
        rng.normal(m, 1, n) for m, n in [(0, 4000), (0.03, 1000), (0, 3000), (0, 9000)]
    )
    theirs = stats.dunnett(*others, control=control)
    shares = [len(other) / (len(other) + len(control)) for other in others]
    ours = dunnett(2 * stats.norm.sf(abs(theirs.statistic)), shares)
    assert 0.001 < ours.min() == pytest.approx(theirs.pvalue.min(), abs=5e-4)


def test_without_a_shared_base_it_is_sidaks_step_down_and_keeps_the_order():
    expected = [1 - 0.97**2, 1 - 0.99**3, 1 - 0.97**2, 1 - 0.995**4]
    assert dunnett([0.04, 0.01, 0.03, 0.005], [0] * 4) == pytest.approx(expected)
    assert dunnett([0, 1], [0.5, 0.5]) == pytest.approx([0, 1])


@pytest.mark.parametrize("rows", [1, 4, 200])
def test_a_rows_level_is_the_p_value_that_is_just_significant(rows):
    level = row_level(0.05, [0.5] * rows)
    assert dunnett([level, *[1] * (rows - 1)], [0.5] * rows)[0] == pytest.approx(0.05, rel=0.01)
    assert level >= 0.05 / rows


@pytest.mark.parametrize(("looks", "level"), [(2, 0.0294), (3, 0.0221), (5, 0.0158), (10, 0.0106)])
def test_equally_spaced_looks_give_the_levels_in_pococks_table(looks, level):
    variances = 1 / np.arange(1, looks + 1)
    assert level * effective_looks(variances, level) == pytest.approx(0.05, abs=3e-4)


def test_unequal_looks_agree_with_scipys_multivariate_normal():
    variances = 1 / np.array([3, 5, 8, 12]) + 0.05
    correlations = np.sqrt(
        np.minimum.outer(variances, variances) / np.maximum.outer(*[variances] * 2)
    )
    z = np.full(4, stats.norm.isf(0.01))
    inside = stats.multivariate_normal(cov=correlations, seed=0).cdf(z, lower_limit=-z)
    assert 0.02 * effective_looks(variances, 0.02) == pytest.approx(1 - inside, abs=3e-4)
