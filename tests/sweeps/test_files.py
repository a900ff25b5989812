"""W&B's sweep format: its distributions, metric and early stopping."""

import math
import re
from collections import Counter

import numpy as np
import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from studies import planned

from ablations import UserError
from ablations.config.yaml_files import parse_yaml
from ablations.store.trials import distributions
from ablations.sweeps.algorithms import WandbHyperbandPruner, sampler_for
from ablations.sweeps.files import parse_sweep

METRIC = "metric: {name: dev/bleu, goal: maximize}"


def sweep(spec="{value: 1}", method="random", rest=""):
    text = f"method: {method}\nparameters:\n  x: {spec}\n{rest}"
    return parse_sweep("mine", parse_yaml(text.encode(), "mine.yaml"), "mine.yaml")


def values(spec, count=1500):
    search, study = sweep(spec), optuna.create_study()
    (axis,) = distributions(search.axes).values()
    draws = (
        sampler_for(search, [], n).sample_independent(study, None, "x", axis) for n in range(count)
    )
    return [search.point({"x": drawn})["x"] for drawn in draws]


@pytest.mark.parametrize(
    ("spec", "law"),
    [
        ("{min: 1.0, max: 3}", stats.uniform(1, 2)),
        ("{distribution: log_uniform, min: -2, max: 1}", stats.loguniform(math.e**-2, math.e)),
        ("{distribution: log_uniform_values, min: 1e-4, max: 1}", stats.loguniform(1e-4, 1)),
        (
            "{distribution: inv_log_uniform, min: -2, max: 1}",
            stats.loguniform(1 / math.e, math.e**2),
        ),
        ("{distribution: inv_log_uniform_values, min: 2, max: 90}", stats.loguniform(2, 90)),
        ("{distribution: normal}", stats.norm()),
        ("{distribution: log_normal, mu: 1, sigma: 0.5}", stats.lognorm(0.5, scale=math.e)),
        ("{distribution: beta, a: 2, b: 5}", stats.beta(2, 5)),
    ],
)
def test_draws_follow_their_distribution(spec, law):
    assert stats.kstest(values(spec), law.cdf).pvalue > 0.001


@pytest.mark.parametrize(
    ("spec", "law", "q"),
    [
        ("q_uniform, min: 3, max: 22, q: 5", stats.uniform(3, 19), 5),
        ("q_uniform, min: 0, max: 0.4, q: 0.1", stats.uniform(0, 0.4), 0.1),
        ("q_log_uniform, min: 0, max: 2", stats.loguniform(1, math.e**2), 1),
        ("q_log_uniform_values, min: 8, max: 64, q: 16", stats.loguniform(8, 64), 16),
        ("q_normal, mu: 4, sigma: 2, q: 2", stats.norm(4, 2), 2),
        ("q_log_normal", stats.lognorm(1), 1),
        ("q_beta, a: 2, b: 2, q: 0.25", stats.beta(2, 2), 0.25),
    ],
)
def test_quantised_draws_are_multiples_counted_from_zero(spec, law, q):
    for value, count in Counter(values(f"{{distribution: {spec}}}")).items():
        assert value == round(round(value / q) * q, 10)
        chance = law.cdf(value + q / 2) - law.cdf(value - q / 2)
        assert stats.binomtest(count, 1500, chance).pvalue > 1e-4


@pytest.mark.parametrize(
    ("spec", "chances"),
    [
        ("{min: 0, max: 1}", {0: 0.5, 1: 0.5}),
        ("{values: [a, b, c], probabilities: [0.8, 0, 0.2]}", {"a": 0.8, "c": 0.2}),
        ("{values: [a, a, null]}", {"a": 2 / 3, None: 1 / 3}),
        ("{distribution: constant, value: 1e-4}", {1e-4: 1}),
    ],
)
def test_choices_come_as_often_as_they_should(spec, chances):
    shares = {value: count / 1500 for value, count in Counter(values(spec)).items()}
    assert shares == pytest.approx(chances, abs=0.04)


@pytest.mark.parametrize(
    "spec",
    [
        "{values: [a, {b: 1}]}",
        "{values: [3, 1, 2], probabilities: [0.1, 0.8, 0.1]}",
        "{min: -3, max: 4}",
        "{distribution: log_normal}",
        "{distribution: q_log_uniform_values, min: 8, max: 64, q: 16}",
    ],
)
def test_a_value_that_wandb_chose_is_found_on_its_axis(spec):
    (parameter,) = sweep(spec).parameters
    for value in values(spec, 30):
        found = parameter.value(parameter.locate(value))
        assert found == (pytest.approx(value) if isinstance(value, float) else value)


@pytest.mark.parametrize(
    ("spec", "rest", "points"),
    [
        ("{min: 1, max: 3}", "", [1, 2, 3]),
        ("{distribution: q_uniform, min: 0.1, max: 0.4, q: 0.1}", "", [0.1, 0.2, 0.3]),
        ("{min: 1, max: 9}", "run_cap: 2", [1, 2]),
    ],
)
def test_a_grid_lists_ranges_as_wandb_does(spec, rest, points):
    assert [point[0].value for point in sweep(spec, "grid", rest).points] == points


def searched(method, rest=METRIC):
    """Return the last 25 of 50 draws. The best is 2, and from 6 on a trial fails."""
    search = sweep("{min: 0.0, max: 10.0}", method, rest)
    study = optuna.create_study(direction="maximize")
    for number in range(50):
        study.sampler = sampler_for(search, [], number)
        trial = study.ask(distributions(search.axes))
        trial.set_user_attr("key", str(number))
        if (x := trial.params["x"]) < 6:
            study.tell(trial, -abs(x - 2))
        else:
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
    assert all((trial.value is None) == (trial.params["x"] >= 6) for trial in study.trials)
    return np.array([trial.params["x"] for trial in study.trials[25:]])


def test_failures_attract_bayes_if_they_are_imputed_as_the_best():
    assert (searched("bayes", f"{METRIC[:-1]}, impute: best}}") >= 6).mean() > 0.6


def test_bayes_closes_in_on_the_best_and_keeps_away_from_failures():
    found = {method: searched(method) for method in ("random", "bayes")}
    assert np.median(abs(found["bayes"] - 2)) < 0.5 * np.median(abs(found["random"] - 2))
    assert (found["bayes"] >= 6).sum() < 0.5 * (found["random"] >= 6).sum()


def hyperband(settings):
    return sweep(rest=f"{METRIC}\nearly_terminate: {{type: hyperband, {settings}}}").hyperband


def pruned(settings, curves, direction="minimize"):
    """Return whether each curve is pruned, once all have been reported."""
    study = optuna.create_study(direction=direction, pruner=WandbHyperbandPruner(settings))
    trials = [study.ask() for _ in curves]
    for trial, curve in zip(trials, curves, strict=True):
        trial.set_user_attr("key", str(trial.number))
        for step, value in enumerate(curve, 1):
            trial.report(value, step)
    return [trial.should_prune() for trial in trials]


def test_rungs_are_wandbs():
    assert hyperband("min_iter: 3").rungs[:3] == (3, 9, 27)
    assert hyperband("min_iter: 1, max_iter: 27, s: 2").rungs == (3, 9)
    assert hyperband("max_iter: 5, s: 4, eta: 2").rungs == (1, 2)


@given(st.lists(st.floats(0, 9), min_size=1, max_size=12, unique=True), st.integers(2, 4))
def test_the_best_share_survives_a_rung(scores, eta):
    rungs, curves = hyperband(f"min_iter: 2, eta: {eta}"), [[5, score] for score in sorted(scores)]
    stops = [place > len(scores) // eta for place in range(len(scores))]
    assert pruned(rungs, [*curves, [0], [99]]) == [*stops, False, False]
    assert pruned(rungs, [[-value for value in curve] for curve in curves], "maximize") == stops


def test_a_lenient_hyperband_goes_by_the_best_value_so_far():
    assert pruned(hyperband("min_iter: 2"), [[1, 5], [3, 3]])[0]
    assert not pruned(hyperband("min_iter: 2, strict: false"), [[1, 5], [3, 3]])[0]


def test_a_grid_runs_whatever_its_metric_says(caplog):
    assert sweep(method="grid", rest="metric: {name: accuracy, target: 0.9}").goal.target is None
    assert "the target is ignored" in caplog.text


def test_keys_that_matter_only_to_wandb_pass(caplog):
    sweep(rest="program: a.py\ncontroller: {type: cloud}\nentity: me\nkind: sweep\ncount: 3")
    assert caplog.messages == ['mine.yaml:8: unknown key "count" is ignored']


@pytest.mark.parametrize(
    ("method", "parameter", "rest", "message"),
    [
        ("bayesian", "seed: {value: 1}", "", ':1: unknown method "bayesian"; did you mean "bayes"'),
        ("bayes", "seed: {value: 1}", "", ":1: this sweep needs `metric: "),
        ("bayes", "seed: {value: 1}", "metric: {name: blue}", ":4: the metric's name cannot be \""),
        ("bayes", "seed: {value: 1}", "metric: {name: dev/bleu}", ":4: W&B's default is to min"),
        ("bayes", "seed: {value: 1}", METRIC.replace("ize", "ise"), ":4: the metric's goal cannot"),
        ("random", "seed: {value: 1}", "run_cap: 0", ':4: "run_cap" needs a whole number'),
        ("grid", "seed: {value: 1}", f"{METRIC}\nearly_terminate: {{type: hyperband}}", ":5: "),
        (
            "grid",
            "model.dropout: {min: 0.0, max: 0.5}",
            "",
            ':3: "model.dropout" is uniform, which',
        ),
        ("grid", "train.steps: {min: 1, max: 1e12}", "", ':3: "train.steps" is uniform'),
        ("grid", "train.steps: {min: 1, max: 100000000000000000000}", "", ": 100,000,000,000,0"),
        ("random", "seed: {min: 2, max: 2}", "", ':3: "seed" needs a "min" below its "max"'),
        ("random", "seed: {min: x1, max: x2}", "", ':3: "seed" needs a number for "min"'),
        (
            "random",
            "seed: {min: 1, max: 2, q: 1}",
            "",
            ':3: "seed" is int_uniform, which has no "q"',
        ),
        ("random", "seed: {distribution: loguniform}", "", ':3: "seed" has the unknown distrib'),
        ("random", "seed: {values: [1, 2], probabilities: [1, 1]}", "", ':3: "seed" needs "prob'),
        ("random", "model.d_ff: {min: 8.0, max: 64.0}", "", ':3: "model.d_ff" cannot be '),
        ("random", "model.norm: {values: [pre, psot]}", "", ':3: "model.norm" cannot be "psot"'),
        ("random", "model.dropuot: {min: 0.0, max: 0.5}", "", ':3: unknown key "model.dropuot"'),
    ],
)
def test_a_mistake_is_refused_with_its_line(workdir, method, parameter, rest, message):
    (workdir / "mine.yaml").write_text(f"method: {method}\nparameters:\n  {parameter}\n{rest}")
    with pytest.raises(UserError, match=re.escape(f"mine.yaml{message}")):
        planned("mine.yaml")
