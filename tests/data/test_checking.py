"""Pairs that cannot be what the config says are refused, whatever their files are called."""

import pytest
from corpora import own, sentences, write_aligned, write_tsv

from ablations import UserError
from ablations.config.identity import run_id
from ablations.config.schema import Config
from ablations.data.corpora import fingerprint
from ablations.data.pinning import pin

pytestmark = pytest.mark.usefixtures("workdir", "cache")

PAIRS = sentences(20)
SWAPPED = [pair[::-1] for pair in PAIRS]


def targets(change):
    return [(a, change(b)) for a, b in PAIRS]


FAULTS = {
    "the source is de and the target en": SWAPPED,
    "the target is not de: 20 of 20": [
        (a, sentences(20, 20)[n][0]) for n, (a, _) in enumerate(PAIRS)
    ],
    "100% of the targets are copies": [(a, a) for a, _ in PAIRS],
    "already in SentencePiece pieces": targets(lambda x: "▁" + x.replace(" ", " ▁")),
    "already in BPE pieces": targets(lambda x: f"{x[:2]}@@ {x[2:]}"),
    "already in WordPiece pieces": targets(lambda x: f"{x[:2]} ##{x[2:]}"),
    "holds markup": targets(lambda x: f"<s>{x}</s>"),
    "the target holds ids or numbers": targets(lambda x: str(len(x))),
    "reference 2 holds ids or numbers": targets(lambda x: f"{x}\t0.{len(x)}"),
    "reference 2 is not de": [(a, f"{b}\t{a}") for a, b in PAIRS],
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_clear_failure_is_refused_with_its_cause_and_the_key(cause, caplog):
    files = write_aligned("a", FAULTS[cause])
    with pytest.raises(UserError, match=rf'a\.en and .*a\.de: .*{cause}.*"data\.check" to false'):
        pin(own(train=files))
    pin(own(train=files, check=False))
    assert not caplog.text


def test_the_key_changes_no_id(caplog):
    configs = [own(train=write_tsv("a.tsv", PAIRS), check=check) for check in (None, False)]
    assert len({run_id(Config(data=pin(data)), fingerprint(data)) for data in configs}) == 1
    assert not caplog.text


def test_each_part_is_checked_through_to_its_end():
    files = [write_tsv("a.tsv", sentences(2000)), write_tsv("b.tsv", [*PAIRS, *SWAPPED * 600])]
    with pytest.raises(UserError, match=r"b\.tsv: .*backwards"):
        pin(own(train=files))


def test_one_known_language_is_enough_to_see_a_swap():
    with pytest.raises(UserError, match="backwards"):
        pin(own(train=write_tsv("a.tsv", SWAPPED), target="gsw"))


@pytest.mark.parametrize(
    ("pairs", "settings", "doubt"),
    [
        ([*PAIRS, *SWAPPED], {}, "the source is not en: 20 of 40"),
        ([*PAIRS, ("<doc>", "<doc>")], {}, "holds markup"),
        (SWAPPED, {"source": "old", "target": "new"}, "old cannot be told from new"),
        ([(a, a) for a, _ in PAIRS], {"target": "en"}, "copies of their sources"),
        (PAIRS, {"target": "gsw"}, ""),
        (PAIRS, {"source": "English", "target": "lb"}, ""),
    ],
)
def test_a_doubt_or_an_unknown_language_is_at_most_a_warning(pairs, settings, doubt, caplog):
    pin(own(train=write_tsv("a.tsv", pairs), **settings))
    assert doubt in caplog.text
    assert bool(doubt) == bool(caplog.text)
