"""A study's plots. One that the study has nothing to show in is left out."""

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
