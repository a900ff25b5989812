"""One check of the pairs that came out of a user's files, whatever their format was."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

from ablations.config.schema import DataConfig
from ablations.data.columns import are_ids
from ablations.data.languages import are_close, code_of
from ablations.errors import UserError

Finding = tuple[bool, str]
"""A finding says whether the failure is clear, then its cause and the way out."""

_SAMPLE, _FEWEST, _CHARACTERS = 256, 3, 300
_DECODE = "so BLEU would not count words; join the pieces into plain text"
# Each has the share of lines above which it is a doubt, and that above which it is clear.
_PATTERNS = {
    f"is already in SentencePiece pieces, {_DECODE}": (r"(^| )\u2581\w", 0.05, 0.5),
    f"is already in BPE pieces, {_DECODE}": (r"\w@@ ", 0.05, 0.2),
    f"is already in WordPiece pieces, {_DECODE}": (r"\w ##\w", 0.05, 0.2),
    "holds markup in place of sentences; give the text alone, or a format that is read": (
        r'^(<[a-zA-Z/?!].*>|\{\s*".*\},?|msg(id|str) ".*|[\d:,.]+ --> [\d:,.]+)$',
        0.02,
        0.3,
    ),
}

log = logging.getLogger(__name__)


class Sample:
    """Pairs at even steps through a stream of any length, since many begin unlike the rest."""

    def __init__(self) -> None:
        self.pairs: list[tuple[str, str]] = []
        self._seen, self._step = 0, 1

    def add(self, chunk: list[tuple[str, str]]) -> None:
        self.pairs += chunk[-self._seen % self._step :: self._step]
        self._seen += len(chunk)
        while len(self.pairs) > _SAMPLE:  # an odd step sees both of two rows that alternate
            self.pairs, self._step = self.pairs[::3], self._step * 3


def check(pairs: Sequence[tuple[str, str]], data: DataConfig, place: str) -> None:
    """Refuse the first clear failure. If there is none, warn of each doubt."""
    rows = [(source, *target.split("\n")) for source, target in pairs if source and target]
    doubts = []
    for is_clear, problem in _findings(rows, data) if rows else ():
        if is_clear:
            raise UserError(
                f'{place}: {problem}. If the pairs are right, set "data.check" to false'
            )
        doubts.append(problem)
    for problem in doubts:
        log.warning('%s: %s. If the pairs are right, set "data.check" to false', place, problem)


def _findings(rows: list[tuple[str, ...]], data: DataConfig) -> Iterator[Finding]:
    names = ["the source", "the target", *(f"reference {n}" for n in range(2, max(map(len, rows))))]
    sides = [[row[n] for row in rows if n < len(row)] for n in range(len(names))]
    for name, lines in zip(names, sides, strict=True):
        for problem, (pattern, doubtful, clear) in _PATTERNS.items():
            found = [line for line in lines if re.search(pattern, line)]
            if len(found) > doubtful * len(lines):
                yield len(found) > clear * len(lines), f"{name}, as in {found[0][:50]!r}, {problem}"
        if len(lines) >= _FEWEST and are_ids(lines) and not all(map(are_ids, sides)):
            problem = f"{name} holds ids or numbers, such as {lines[0][:50]!r}; give the text alone"
            yield not data.columns and not re.search(r"[^\W\d]", "".join(lines)), problem
    if (tabbed := sum("\t" in row[1] for row in rows)) > max(1, len(rows) / 50):
        problem = f"{tabbed} of {len(rows)} sampled targets hold a tab, and count as one sentence"
        yield tabbed > len(rows) / 5, f"{problem}; give each reference a file of its own"
    source, target = code_of(data.source), code_of(data.target)
    alike = sum(row[0].casefold() == row[1].casefold() for row in rows) / len(rows)
    if len(rows) >= _FEWEST and alike > (0.9 if source == target else 0.5):
        problem = f"{alike:.0%} of the targets are copies of their sources; give the translations"
        yield alike > 0.9 and source != target, problem
    if source != target and (are_close(source, target) or not {source, target} & {*_chances("")}):
        yield False, f"{data.source} cannot be told from {data.target}; check which comes first"
    elif _are_swapped(rows, source, target):
        problem = f"the source is {data.target} and the target {data.source}, which is backwards"
        yield (
            True,
            f'{problem}; swap the two files, "data.columns", or "data.source" and "data.target"',
        )
    for name, lines in zip(names, sides, strict=True):
        yield from _other_language(name, lines, data, "source" if name == names[0] else "target")


def _are_swapped(rows: list[tuple[str, ...]], source: str, target: str) -> bool:
    """A choice between two languages can be made on phrases too short to tell one of them all."""

    def vote(line: str, own: str, other: str) -> int:
        ours, theirs = (_chances(line).get(language, 0) for language in (own, other))
        return (theirs > max(10 * ours, 0.1)) - (ours > max(10 * theirs, 0.1))

    votes = [
        Counter(vote(row[side], *languages) for row in rows)
        for side, languages in enumerate([(source, target), (target, source)])
        if languages[1] in _chances("")
    ]
    if len(votes) == 1:  # the unknown language may pass for the known one, but not the reverse
        side, known = (0, source) if source in _chances("") else (1, target)
        if sum(_chances(row[side])[known] > 0.1 for row in rows) > len(rows) / 10:
            return False
    fewest = max(2, len(rows) / 5)
    return source != target and all(x[1] >= max(fewest, 9 * x[-1]) for x in votes)


def _other_language(name: str, lines: list[str], data: DataConfig, key: str) -> Iterator[Finding]:
    stated = getattr(data, key)
    if (code := code_of(stated)) not in _chances(""):
        return
    best = (_chances(line).most_common(1)[0] for line in lines)
    votes = Counter(language for language, chance in best if chance > 0.5)
    others = Counter({x: n for x, n in votes.items() if x != "zxx" and not are_close(x, code)})
    if others.total() >= max(_FEWEST, len(lines) / 5, votes.total() / 3):
        ((found, count),) = others.most_common(1)
        yield (
            count >= 0.9 * votes.total() and count >= 0.7 * len(lines),
            f"{name} is not {stated}: {count} of {len(lines)} sampled sentences read as {found}; "
            f'check "data.{key}", and which files and columns are read',
        )


@lru_cache(8 * _SAMPLE)
def _chances(line: str) -> Counter[str]:
    """Return the probability of each language that the identifier knows."""
    chances: Counter[str] = Counter()
    for language, chance in _identifier().rank(line[:_CHARACTERS]):
        chances[code_of(language)] += chance
    return chances


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
