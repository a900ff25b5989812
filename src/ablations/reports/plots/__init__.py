"""A study's plots. Each module gives one, or None if the study has nothing for it to show."""

from ablations.reports.figures import Plot
from ablations.reports.plots import cost, curves, differences, factors, lengths
from ablations.reports.results import Results

_MAKERS = {
    "differences": differences.plot,
    "factors": factors.plot,
    "curves": curves.plot,
    "cost": cost.plot,
    "lengths": lengths.plot,
}
NAMES = tuple(_MAKERS)


def plots(results: Results) -> list[Plot]:
    """Not yet drawn, so this is quick."""
    return [plot for make in _MAKERS.values() if (plot := make(results))]
