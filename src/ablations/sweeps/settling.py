"""`--settle`: after the first seeds, more go only to the rows that they can still settle.

Seeds are added in rounds, and the rows are judged only between rounds. A round is stored before it
is trained, so a command that was stopped finishes it before it looks again.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median_high
from typing import NamedTuple

import pandas as pd

from ablations.config.identity import variant_name, variant_of
from ablations.config.schema import Config
from ablations.errors import UserError
from ablations.launch.options import Options
from ablations.stats import sequential
from ablations.stats.verdicts import MIN_SEEDS, Judgement
from ablations.store.records import Failure
from ablations.store.settling import Rule, extend_rules, read_rules
from ablations.sweeps.estimates import estimate
from ablations.sweeps.planning import MOST_SEEDS, Plan, job_of, seed_axis
from ablations.sweeps.progress import duration

Rules = dict[Config, Rule]
# Judges the sweeps' variants by these rules, and gives each one's reference.
Look = Callable[[Rules], tuple[Mapping[Config, Judgement], Mapping[Config, Config]]]


class Forecast(NamedTuple):
    """What settling adds to the first seeds. What takes finished runs to estimate may be None."""

    looks: list[int]
    most_runs: int
    expected_runs: int | None
    seconds_a_run: float | None
    seeds_for_same: int | None
    """With this many seeds, a row that truly equals base is likely to be called the same."""

    def describe(self) -> str:
        def cost(runs: int) -> str:
            time = f", about {duration(runs * self.seconds_a_run)}" if self.seconds_a_run else ""
            return f"{runs} run(s){time if runs else ''}"

        looks = ", ".join(map(str, self.looks))
        most = f"--settle looks at {looks} seeds, and adds at most {cost(self.most_runs)}."
        if self.expected_runs is None:
            return f"{most} Once the first seeds are trained, this says what the margin costs."
        if self.seeds_for_same is None:
            same = "At this margin, no number of seeds is likely to show that a row is the same."
        else:
            same = (
                f"At this margin, a row that equals base needs about {self.seeds_for_same} seeds."
            )
        return f"{most} Expect {cost(self.expected_runs)}. {same}"


@dataclass
class Settling:
    plan: Plan
    options: Options
    look: Look
    most: int
    deadline: float

    @staticmethod
    def of(
        plan: Plan, options: Options, look: Look, max_seeds: int | None, budget: str | None
    ) -> "Settling":
        """Check the request, and start the budget's clock."""
        if not plan.grids:
            raise UserError("a search has no verdicts to settle; drop --settle, or name a grid")
        for grid in plan.grids:
            if place := seed_axis(plan.sweeps[grid.name]):
                raise UserError(f"{place}: this sweep sets the seeds itself; drop --settle")
        first = max(MIN_SEEDS, *plan.grids[0].seeds)
        if max_seeds is not None and not first <= max_seeds <= MOST_SEEDS:
            raise UserError(
                f"--max-seeds cannot be {max_seeds}; use {first} or more, up to {MOST_SEEDS:,}"
            )
        most = max_seeds or max(sequential.MAX_SEEDS, first)
        return Settling(plan, options, look, most, time.monotonic() + _seconds(budget))

    def run(
        self, train_first: Callable[[Plan], None], train_more: Callable[[Plan, set[str]], None]
    ) -> tuple[Plan, dict[str, str]]:
        """Return the plan with all its runs, and for each unclear row why it was left.

        `train_more` also gets the runs that have failed, which it need not try again.
        """
        train_first(plan := self.with_seeds(rules := self.rules()))
        extend_rules(self.plan.study, rules)
        while True:
            outcomes = [(job, job.outcome()) for job in plan.jobs]
            failed = [job for job, outcome in outcomes if isinstance(outcome, Failure)]
            if any(outcome is None for _, outcome in outcomes) or (
                failed and self.options.fail_fast
            ):
                return plan, {}
            added, left = self._next_round(rules, {variant_of(job.config) for job in failed})
            if not added:
                return plan, {variant_name(plan.base.config, row): why for row, why in left.items()}
            extend_rules(self.plan.study, added)
            train_more(plan := self.with_seeds(rules := self.rules()), {job.id for job in failed})

    def rules(self) -> Rules:
        """Return the rule of each of the plan's variants, going on from any that is stored."""
        stored, first = read_rules(self.plan.study), max(self.plan.grids[0].seeds)
        looks, rules = sequential.plan_looks(first, self.most), {}
        for variant in self._sweeps_by_variant():
            old = stored.get(variant, Rule(looks=[], seeds=0))
            rules[variant] = Rule(looks=sorted({*looks, *old.looks}), seeds=max(first, old.seeds))
        return rules

    def with_seeds(self, rules: Rules) -> Plan:
        """Return the plan with every seed that the rules give."""
        plan, sweeps = self.plan, self._sweeps_by_variant()
        configs = {variant_of(job.config): job.config for job in plan.jobs}
        added = [
            job_of(plan.study, plan.base, configs[variant].with_seed(seed), sweeps[variant])
            for seed in range(max(plan.grids[0].seeds) + 1, self.most + 1)
            for variant, rule in rules.items()
            if seed <= rule.seeds
        ]
        return replace(plan, jobs=[*plan.jobs, *added])

    def forecast(self) -> Forecast:
        rules = self.rules()
        base, rows = rules[self._base], [row for row in rules if row != self._base]
        is_begun = self.plan.study.exists() and not self.plan.awaits_tuning
        judged, references = self.look(rules) if is_begun else ({}, {})
        tested = [judged[row] for row in rows if row in judged and judged[row].difference.noise]
        ahead = [
            row for row in rows if row not in judged or sequential.goes_on(judged[row], self.most)
        ]
        open_rules = {
            row: rules[row].model_copy(update={"seeds": self.most})
            for each in ahead
            for row in (each, references.get(each, self._base))
        }
        fullest = self.with_seeds(rules | open_rules)
        added = Plan(fullest.study, fullest.base, fullest.jobs[len(self.plan.jobs) :])
        most_runs = sum(job.outcome() is None for job in added.jobs)
        cost = estimate(added, self.options)

        expected = None
        if len(tested) == len(rows):  # each row goes on to a look unless the one before settles it
            runs = [self._expected_runs(judged[row], rules[row]) for row in ahead]
            base_runs = min(max(0, self.most - base.seeds), sum(runs))
            expected = min(most_runs, round(sum(runs) + base_runs))
        needs = [each.seeds_for_same() or float("inf") for each in tested]
        for_same = median_high(needs) if needs else float("inf")
        return Forecast(
            base.looks,
            most_runs,
            expected,
            cost and cost.seconds / most_runs,
            for_same if isinstance(for_same, int) else None,
        )

    def _expected_runs(self, judgement: Judgement, rule: Rule) -> float:
        later = [look for look in rule.looks if judgement.seeds < look < self.most]
        return sum(
            (after - before) * (1 - judgement.chance_of_verdict(before))
            for before, after in pairwise([judgement.seeds, *later, self.most])
        )

    def _next_round(self, rules: Rules, failed: set[Config]) -> tuple[Rules, dict[Config, str]]:
        """Return the rules that give more seeds, and why each other unclear row gets none."""
        (judged, references), wanted, left = self.look(rules), {}, {}
        for row, rule in rules.items():
            judgement, reference = judged.get(row), references.get(row, self._base)
            if row == reference or (judgement and judgement.verdict != "unclear"):
                continue
            given = min(rule.seeds, rules[reference].seeds)
            if failed & {row, reference}:
                name = "it" if row in failed else variant_name(self.plan.base.config, reference)
                left[row] = f"a run of {name} has failed"
            elif judgement is None:
                left[row] = "its scores cannot be compared with base's"
            elif given >= self.most or not sequential.goes_on(judgement, self.most):
                left[row] = self._why_not(judgement, given)
            else:
                look = sequential.next_look(rule.looks, max(given, judgement.seeds))
                wanted[row] = min(look, self.most)

        rows = sorted(wanted, key=lambda row: -judged[row].chance_of_verdict(wanted[row]))
        while rows:
            seeds = {row: wanted[row] for row in rows}
            for reference in {references[row] for row in rows}:
                beside = [wanted[row] for row in rows if references[row] == reference]
                count = sequential.base_seeds(beside, self.most)
                seeds[reference] = max(count, seeds.get(reference, 0))
            added = {
                row: Rule(looks=rules[row].looks, seeds=max(count, rules[row].seeds))
                for row, count in seeds.items()
            }
            if self._fits_budget(self.with_seeds(rules | added)):
                return added, left
            left[rows.pop()] = "its next seeds would overrun --budget"
        return {}, left

    def _why_not(self, judgement: Judgement, given: int) -> str:
        if judgement.is_biased:
            return "some seeds diverged"
        if judgement.difference.noise is None:
            return "its scores give no interval"
        if (needed := judgement.seeds_needed()) is None:
            way_out = "no number of seeds is likely to settle it on this dev set"
        else:
            way_out = f"it is likely to need {needed}"
        if max(given, judgement.seeds) >= self.most:
            return f"it has reached --max-seeds {self.most}; {way_out}"
        chance = judgement.chance_of_verdict(self.most)
        return f"the chance of a verdict by {self.most} seeds is only {chance:.0%}; {way_out}"

    def _fits_budget(self, plan: Plan) -> bool:
        if self.deadline == float("inf"):
            return True
        cost = estimate(plan, self.options)
        return time.monotonic() + (cost.seconds if cost else 0) <= self.deadline

    @property
    def _base(self) -> Config:
        return variant_of(self.plan.base.config)

    def _sweeps_by_variant(self) -> dict[Config, Sequence[str]]:
        return {variant_of(job.config): job.sweeps for job in self.plan.jobs}


def _seconds(budget: str | None) -> float:
    if budget is None:
        return float("inf")
    with suppress(ValueError, OverflowError):
        if (seconds := pd.Timedelta(budget).total_seconds()) >= 1:
            return seconds
    raise UserError(f'--budget cannot be "{budget}"; give a time with its unit, such as 90m or 2h')
