import pytest

from ablations.complexity import fit


@pytest.mark.parametrize(
    ("hops", "wider", "expected"),
    [
        ([2.1, 1.9, 2.2], None, "1"),
        ([1.8, 2.2, 2.7], None, "log n"),
        ([4, 6, 8], 5, "log n"),
        ([4, 8, 16], None, "√n"),
        ([4, 16, 64], 32, "n/r"),
        ([4, 16, 64], 64, "n"),
    ],
)
def test_a_paths_class_follows_its_growth(hops, wider, expected):
    assert fit.path_class(list(zip([16, 64, 256], hops, strict=True)), wider, "r") == expected


@pytest.mark.parametrize(
    ("ratios", "expected"),
    [
        ([0.5, 0.75, 1.25], (48, None, None)),
        ([1.5, 0.5, 1.5], (48, None, None)),
        ([0.5, 1.5, 0.9], (None, 64, None)),
        ([1.1, 1.2, 1.3], (None, None, 16)),
        ([], (None, None, None)),
    ],
)
def test_a_crossover_is_the_last_crossing_or_a_bound(ratios, expected):
    crossover = fit.Crossover(list(zip([16, 32, 64], ratios, strict=False)))
    assert (crossover.n, crossover.above, crossover.below) == expected
