"""`python -m benchmarks.agreement STUDY...`: a check of the error bars on real runs.

A row's differences from base on the dev set and on the test set estimate the same thing, if the two
sets are alike. They should be further apart than their intervals allow about once in twenty rows.
The same models are scored on both, so a seed's luck cancels in part, and this check cannot find
intervals that are too narrow for that luck alone.
"""

import sys

import numpy as np
import pandas as pd

from ablations import UserError
from ablations.metrics import BLEU
from ablations.reports import formatting
from ablations.reports.results import tabulate
from ablations.store.records import Study


def disagreements(study: Study) -> pd.DataFrame:
    """Return each model's two differences in BLEU, their gap, and the gap that is allowed."""
    dev, test = tabulate(study, "dev"), tabulate(study, "test")
    sides = dev.rows(BLEU), test.rows(BLEU)
    found = []
    for pair in ([side[row] for side in sides] for row in dev.main_rows):
        if all(side["delta_low"] is not None for side in pair):
            found.append(
                {
                    "row": formatting.name(pair[0]),
                    "dev": formatting.difference(pair[0]),
                    "test": formatting.difference(pair[1]),
                    "gap": abs(pair[0]["delta"] - pair[1]["delta"]),
                    "allowed": np.hypot(*(side["delta_high"] - side["delta"] for side in pair)),
                }
            )
    return pd.DataFrame(found, columns=["row", "dev", "test", "gap", "allowed"])


def main(names: list[str]) -> None:
    for name in names or ["reference"]:
        rows = disagreements(Study.existing(name)[0])
        print(rows.to_string(index=False, float_format="{:.2f}".format))
        beyond = rows["row"][rows["gap"] > rows["allowed"]]
        print(f'"{name}": {len(beyond)} of {len(rows)} rows disagree.', *beyond)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except UserError as error:
        sys.exit(f"error: {error}")
