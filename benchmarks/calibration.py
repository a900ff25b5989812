"""How often the verdicts are wrong, and what `--settle` saves, in seeded simulations.

`python -m benchmarks.calibration [--trials N]` prints the figures of docs/statistics.md. They do
not depend on the machine.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from tests.simulations import World, fixed, settled

ROOT = Path(__file__).parents[1]
MARGIN = 0.5
SEED_SD = 0.3  # a little above that of the published rows
PUBLISHED = ROOT / "results/reference/table3.csv"


def rate(trials: int, event: Callable[[np.random.Generator], float]) -> float:
    generator = np.random.default_rng(0)
    return float(np.mean([event(generator) for _ in range(trials)]))


def false_alarms(fewest: int) -> None:
    print("| Rows | Shared luck | Any `better` or `worse` | Under `--settle` |", end=" ")
    print("`same` at the margin | Under `--settle` |")
    for rows, trials in ((2, 5 * fewest), (5, 2 * fewest), (30, fewest)):
        for luck in (0, 1):
            cells = [str(rows), "yes" if luck else "no"]
            # No margin, since `same` would hide some false alarms.
            null = World([0] * (rows - 1), SEED_SD, luck)
            for design in (fixed, settled):

                def any_alarm(generator, design=design, null=null) -> bool:  # noqa: ANN001
                    judged = design(null, generator, None).judged.values()
                    return any(each.verdict != "unclear" for each in judged)

                cells.append(f"{rate(trials, any_alarm):.1%}")
            # Little noise, since only a narrow interval can fit within the margin.
            edge = World([MARGIN] * (rows - 1), SEED_SD / 3, luck)
            for design in (fixed, settled):

                def same(generator, design=design, edge=edge) -> float:  # noqa: ANN001
                    judged = design(edge, generator, MARGIN).judged.values()
                    return float(np.mean([each.verdict == "same" for each in judged]))

                cells.append(f"{rate(trials * 2 // rows, same):.1%}")
            print(f"| {' | '.join(cells)} |", flush=True)


def coverage(trials: int) -> None:
    def covered(deviations: Callable[[np.random.Generator], np.ndarray], rows: slice) -> str:
        def event(generator: np.random.Generator) -> float:
            seed_sd = SEED_SD * deviations(generator)
            judged = fixed(World([0] * (len(seed_sd) - 1), seed_sd), generator, None).judged
            return float(np.mean([each.p >= 0.05 for each in [*judged.values()][rows]]))

        return f"{rate(trials, event):.1%}"

    def width(seed_sd: np.ndarray) -> float:
        world = World([0] * (len(seed_sd) - 1), seed_sd)
        return rate(
            trials // 10, lambda g: fixed(world, g, None).judged[1].difference.noise.half_width()
        )

    print(
        "\n| Rows | Spread over a factor of four | A lone noisy row | Its neighbours | Wider by |"
    )
    for rows in (2, 5, 30):
        lone = np.array([*[1] * (rows - 1), 3])
        cells = [
            covered(lambda generator, rows=rows: 4 ** generator.random(rows), slice(None)),
            covered(lambda _, lone=lone: lone, slice(-1, None)),
            covered(lambda _, lone=lone: lone, slice(-1)) if rows > 2 else "",
            f"{width(lone) / width(np.ones(rows)) - 1:.0%}" if rows > 2 else "",
        ]
        print(f"| {rows} | {' | '.join(cells)} |", flush=True)


def savings(trials: int) -> None:
    """The true effects are the published study's differences, in its own sweeps."""
    table = pd.read_csv(PUBLISHED).dropna(subset="delta_bleu")
    print("\n| Seed deviation | `--settle`: runs | Verdicts | Equal seeds: runs | Saved |")
    for seed_sd in (SEED_SD, 0.5):
        world = World(table["delta_bleu"], seed_sd, item_sd=0.1, families=table["sweep"].tolist())
        runs, verdicts = _mean_outcome(trials, lambda g, w=world: settled(w, g, MARGIN))
        equal = [
            _mean_outcome(trials, lambda g, w=world, n=seeds: fixed(w, g, MARGIN, n))
            for seeds in range(3, 13)
        ]
        # Between two numbers of seeds it is interpolated, which favours equal seeds.
        equal_runs = np.interp(verdicts, *np.transpose(equal)[::-1], right=np.nan)
        print(
            f"| {seed_sd} | {runs:.0f} | {verdicts:.1f} of {len(table)} | {equal_runs:.0f} | "
            f"{1 - runs / equal_runs:.0%} |",
            flush=True,
        )


def _mean_outcome(trials: int, design: Callable) -> Sequence[float]:
    generator = np.random.default_rng(0)
    outcomes = [design(generator) for _ in range(trials)]
    return np.mean([(outcome.runs, outcome.verdicts) for outcome in outcomes], axis=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000, help="small studies get more")
    trials = parser.parse_args().trials
    false_alarms(trials)
    coverage(trials)
    savings(trials // 20)
