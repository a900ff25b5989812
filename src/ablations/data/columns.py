"""Finding the source and the target among the columns of a table or the fields of a record."""

import logging
import re
from collections.abc import Sequence
from typing import NoReturn

from ablations.config.schema import DataConfig
from ablations.data.languages import code_of, is_language, words_of
from ablations.errors import UserError

_ROLES = (
    {"source", "src", "input", "original"},
    {"target", "tgt", "trg", "output", "translation", "reference", "ref"},
)
_ABOUT_TEXT = {"text", "sentence", "sentences", "sent", "segment", "phrase", "translation"}
_OTHER_NAMES = {"id", "index", "question", "answer", "prompt", "completion", "col", "column"}
_REGIONS = {"us", "gb", "br", "cn", "tw", "mx", "at", "ch", "hans", "hant", "latn", "cyrl", "jpan"}
# Numbers, dates, ids, addresses, and the credit that Tatoeba puts beside each pair.
_NO_SENTENCE = re.compile(r"[\d\W]*|[!-~]*\d|https?://\S+|CC-BY .*")

log = logging.getLogger(__name__)


def by_name(names: Sequence[str], data: DataConfig) -> tuple[int, int] | None:
    """The columns that `data.columns` names; else those named for the languages, or their roles."""
    if data.columns and any(isinstance(column, str) for column in data.columns):
        return _two([_called(names, column) for column in data.columns])
    languages = data.source, data.target
    return (
        _two([_called(names, language) for language in languages])
        or _two([_named_for(names, language) for language in languages])
        or _two(
            [
                [n for n, x in enumerate(names) if _essence(x) & role and _is_heading(x)]
                for role in _ROLES
            ]
        )
    )


def is_header(cells: Sequence[str]) -> bool:
    """Whether a row that names neither side is still no pair: `1, 2`, or `question, answer`."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    numbering = [[str(n + first) for n in range(len(filled))] for first in (0, 1)]
    headings = [*filter(_is_heading, filled)]
    # "English, Englisch" and "Text, Text" are pairs.
    distinct = {code_of(x) if is_language(x.casefold()) else x.casefold() for x in headings}
    return len(filled) > 1 and (filled in numbering or len(distinct) > 1)


def choose(
    names: Sequence[str] | None, rows: Sequence[Sequence[str]], data: DataConfig, place: str
) -> tuple[int, int]:
    """The source's and the target's column. `rows` are the first few."""
    width = len(names) if names else max(map(len, rows))
    if data.columns and isinstance(data.columns[0], int) and isinstance(data.columns[1], int):
        if max(data.columns[0], data.columns[1]) > width:
            raise UserError(f'{place}: there are only {width} columns; mend "data.columns"')
        return data.columns[0] - 1, data.columns[1] - 1
    if names and (found := by_name(names, data)):
        # "id" is also the code of Indonesian.
        ids = [n for n in found if names[n].casefold() == "id" and not _holds_sentences(rows, n)]
        if ids and not data.columns:
            _refuse(place, 'no text in the column "id"', names)
        return found
    if data.columns:
        _refuse(place, f"no columns {data.columns[0]} and {data.columns[1]}", names or rows[0])
    if names and any(is_language(word) and word != "id" for x in names for word in _essence(x)):
        _refuse(place, f"no single column for each of {data.source} and {data.target}", names)
    texts = [n for n in range(width) if width == 2 or _holds_sentences(rows, n)]
    if len(texts) > 2 and not names and texts[:2] == [0, 1]:
        log.warning('%s: reading the first two of %d columns; see "data.columns"', place, width)
    elif len(texts) != 2:
        _refuse(place, "no telling which two columns hold the pairs", names or rows[0])
    return texts[0], texts[1]


def _refuse(place: str, problem: str, cells: Sequence[str]) -> NoReturn:
    shown = ", ".join(repr(cell[:30]) for cell in cells[:12])
    raise UserError(
        f'{place}: there is {problem} among {shown}; check "data.source" and "data.target", or '
        'set "data.columns" to two names or numbers, such as [1, 2], and perhaps "data.header"'
    )


def _two(found: list[list[int]]) -> tuple[int, int] | None:
    source, target = found
    return (source[0], target[0]) if len(source) == len(target) == 1 and source != target else None


def _called(names: Sequence[str], column: int | str) -> list[int]:
    if isinstance(column, int):
        return [column - 1] if column <= len(names) else []
    plain, wanted = [name.strip().casefold() for name in names], column.strip().casefold()
    nested = [n for n, name in enumerate(plain) if name == f"translation.{wanted}"]
    return nested or [n for n, name in enumerate(plain) if name == wanted]


def _named_for(names: Sequence[str], language: str) -> list[int]:
    def is_named(name: str) -> bool:
        words = _essence(name) - _REGIONS - _ROLES[0] - _ROLES[1]
        return set(map(code_of, words)) == {code_of(language)} and _is_bare(name)

    return [n for n, name in enumerate(names) if is_named(name)]


def _essence(name: str) -> set[str]:
    words = set(words_of(name))
    return words - _ABOUT_TEXT or words


def _is_bare(cell: str) -> bool:
    """A heading does not end as a sentence does."""
    return not cell.rstrip().endswith((".", "!", "?"))


def _is_heading(cell: str) -> bool:
    known = _ABOUT_TEXT | _OTHER_NAMES | _ROLES[0] | _ROLES[1]
    words = [word.rstrip("0123456789") for word in words_of(cell)]
    # One short word such as "no" or "it" may be a language, but several in a row are a phrase.
    languages = [word for word in words if is_language(word) and word not in known]
    others = [word for word in words if word and word not in languages]
    return any(words) and _is_bare(cell) and len(languages) <= 1 and set(others) <= known


def _holds_sentences(rows: Sequence[Sequence[str]], column: int) -> bool:
    cells = [row[column].strip() for row in rows if column < len(row)]
    is_constant = len(cells) > 2 and len(set(cells)) == 1
    return not is_constant and not all(map(_NO_SENTENCE.fullmatch, cells))
