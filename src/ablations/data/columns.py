"""Finding the source and the target among the columns of a table or the fields of a record."""

import logging
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

from ablations.config.schema import DataConfig
from ablations.data.languages import code_of, is_language, words_of
from ablations.errors import UserError

_ROLES = (
    {"source", "src", "input", "original", "question", "prompt"},
    {"target", "tgt", "trg", "output", "translation", "reference", "ref", "answer", "completion"},
)
_ABOUT_TEXT = {"text", "sentence", "sentences", "sent", "segment", "phrase", "translation"}
_ABOUT_TEXT |= {"word", "words"}
_OTHER_NAMES = {"id", "index", "col", "column"}
_REGIONS = {"us", "gb", "br", "cn", "tw", "mx", "at", "ch", "hans", "hant", "latn", "cyrl", "jpan"}
# Numbers, dates, ids, addresses, and the credit that Tatoeba puts beside each pair.
_NO_SENTENCE = re.compile(r"[\d\W]*|(?=.*[\d/_])[!-~]*+(?<![.!?])|https?://\S+|CC-BY .*")
_LABEL = re.compile(r"[\w-]+( [\w-]+){0,2}", re.ASCII)

Rows = Sequence[Sequence[str]]

log = logging.getLogger(__name__)


def by_name(names: Sequence[str], data: DataConfig) -> tuple[int, int] | None:
    """Return the columns that `data.columns` names, or else those named for a language or role."""
    if data.columns and any(isinstance(column, str) for column in data.columns):
        return _two([_called(names, column) for column in data.columns])
    languages = data.source, data.target
    return (
        _two([_called(names, language) for language in languages])
        or _two([_named_for(names, language) for language in languages])
        or _two(_in_roles(names))
    )


def numbers(data: DataConfig) -> tuple[int, int] | None:
    """Return the columns, counted from 0, if `data.columns` numbers both."""
    source, target = data.columns or (None, None)
    return (source - 1, target - 1) if isinstance(source, int) and isinstance(target, int) else None


def is_header(cells: Sequence[str]) -> bool:
    """Return whether a row that names no side is still no pair: `1, 2`, or `id, text, text2`."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    headings = [*filter(_is_heading, filled)]
    # "English, Englisch" and "Text, Text" are pairs.
    distinct = {code_of(x) if is_language(x.casefold()) else x.casefold() for x in headings}
    return len(filled) > 1 and (_is_numbering(filled) or len(distinct) > 1)


def choose(
    names: Sequence[str] | None,
    rows: Rows,
    data: DataConfig,
    path: Path,
    line: int,
    *,
    in_order: bool = True,
) -> tuple[int, int]:
    """Choose the source's and the target's column. `rows` are the first few, from `line` on.

    `in_order` is whether the source comes first if nothing else tells. A record has no order.
    """
    place, width = f"{path}:{line}", len(names) if names else max(map(len, rows))
    if found := numbers(data):
        if max(found) >= width:
            raise UserError(f'{place}: there are only {width} columns; fix "data.columns"')
        if names and _two([_named_for(names, x) for x in (data.target, data.source)]) == found:
            raise UserError(
                f'{place}: "data.columns" puts the column "{names[found[0]]}" first, but the '
                f"source language is {data.source}; the setting holds for all of a config's files, "
                "so drop it and give each a header row"
            )
        return found
    found = by_name(names, data) if names else None
    if data.columns:
        if not found:
            _refuse(place, f"no columns {data.columns[0]} and {data.columns[1]}", names or rows[0])
        return found
    texts = [n for n in range(width) if _holds_sentences(rows, n)]
    if names and found:
        by_role = found == _two(_in_roles(names))
        for n in found:
            # "id" is also the code of Indonesian, and "source" may say where a pair is from.
            doubtful = names[n].casefold() == "id" or (by_role and set(texts) - set(found))
            if doubtful and n not in texts:
                _refuse(place, f'no text in the column "{names[n]}"', names)
        if not by_role:
            return found
    elif names and any(is_language(word) and word != "id" for x in names for word in _essence(x)):
        _refuse(place, f"no single column for each of {data.source} and {data.target}", names)
    if not found:
        found = _by_content(names, rows, width, texts, place)
        if names:
            found = _ordered(found, names, place, in_order)
    _refuse_reversed(found, rows, data, path, place)
    return found


def _by_content(
    names: Sequence[str] | None, rows: Rows, width: int, texts: list[int], place: str
) -> tuple[int, int]:
    if width == 2:
        ids = [len(cells := _cells(rows, n)) > 2 and _are_ids(cells) for n in (0, 1)]
        if ids[0] != ids[1]:
            _refuse(place, f"no text in column {ids.index(True) + 1}", names or rows[0])
        return 0, 1
    if len(texts) > 2 and not names and texts[:2] == [0, 1] and _rest_are_remarks(rows, texts):
        log.warning('%s: reading the first two of %d columns; see "data.columns"', place, width)
    elif len(texts) != 2:
        _refuse(place, "no telling which two columns hold the pairs", names or rows[0])
    return texts[0], texts[1]


def _rest_are_remarks(rows: Rows, texts: list[int]) -> bool:
    """A third language, or the true target, would have about as much to say as the first two."""
    source, target, *rest = (sum(map(len, set(_cells(rows, n)))) for n in texts)
    return max(rest) < 0.6 * min(source, target)


def _ordered(
    found: tuple[int, int], names: Sequence[str], place: str, in_order: bool
) -> tuple[int, int]:
    """One name is enough to tell the sides apart, as in `translation, text`."""
    two = [names[n] for n in found]
    source, target = _in_roles(two)
    if _is_numbering(two) or _is_numbering(two[::-1]):
        return found if two[0] < two[1] else found[::-1]
    if len(source) + len(target) == 1:
        return found if source == [0] or target == [1] else found[::-1]
    if not in_order and not all(map(str.isdigit, two)):
        _refuse(place, "no telling which field is the source", names)
    return found


def _refuse_reversed(
    found: tuple[int, int], rows: Rows, data: DataConfig, path: Path, place: str
) -> None:
    """WMT's `news.de-en.tsv` has German first, and so has a row that begins `deu, eng`."""
    backwards = code_of(data.target), code_of(data.source)
    if backwards[0] == backwards[1]:
        return
    in_rows = (
        tuple(code_of(x) for n, x in enumerate(row) if n not in found and is_language(x.casefold()))
        for row in rows
    )
    in_name = backwards in pairwise(map(code_of, words_of(path.name)))
    if in_name or backwards in in_rows:
        source, target = found[0] + 1, found[1] + 1
        raise UserError(
            f"{place}: its {'name puts' if in_name else 'rows put'} {data.target} first, but the "
            f'source language is {data.source}; set "data.columns" to [{target}, {source}] if '
            f"column {target} has {data.source}, or else to [{source}, {target}]; or name the "
            "languages in a header row"
        )


def shown(cells: Sequence[str]) -> str:
    return ", ".join(repr(cell[:30]) for cell in cells[:12])


def _refuse(place: str, problem: str, cells: Sequence[str]) -> NoReturn:
    raise UserError(
        f'{place}: there is {problem} among {shown(cells)}; check "data.source" and "data.target", '
        'or set "data.columns" to two names or numbers, such as [1, 2], and perhaps "data.header"'
    )


def _in_roles(names: Sequence[str]) -> list[list[int]]:
    return [
        [n for n, x in enumerate(names) if _essence(x) & role and _is_heading(x)] for role in _ROLES
    ]


def _is_numbering(names: Sequence[str]) -> bool:
    """Return whether the names only count the columns, as `1, 2`, `0, 1` and `V1, V2` do."""
    stem = names[0][:-1]
    return " " not in stem and any(
        list(names) == [f"{stem}{first + n}" for n in range(len(names))] for first in (0, 1)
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
        return set(map(code_of, words)) == {code_of(language)} and is_bare(name)

    return [n for n, name in enumerate(names) if is_named(name)]


def _essence(name: str) -> set[str]:
    words = set(words_of(name))
    return words - _ABOUT_TEXT or words


def is_bare(cell: str) -> bool:
    """A heading does not end as a sentence does."""
    return not cell.rstrip().endswith((".", "!", "?", "\u3002"))


def _is_heading(cell: str) -> bool:
    known = _ABOUT_TEXT | _OTHER_NAMES | _ROLES[0] | _ROLES[1]
    words = [word.rstrip("0123456789") for word in words_of(cell)]
    # One short word such as "no" or "it" may be a language, but several in a row are a phrase.
    languages = [word for word in words if is_language(word) and word not in known]
    others = [word for word in words if word and word not in languages]
    return any(words) and is_bare(cell) and len(languages) <= 1 and set(others) <= known


def _cells(rows: Rows, column: int) -> list[str]:
    return [row[column].strip() for row in rows if column < len(row) and row[column].strip()]


def _are_ids(cells: list[str]) -> bool:
    return all(map(_NO_SENTENCE.fullmatch, cells))


def _holds_sentences(rows: Rows, column: int) -> bool:
    cells = _cells(rows, column)
    is_constant = len(cells) > 2 and len(set(cells)) == 1
    is_labels = len(set(cells)) <= len(cells) / 3 and all(map(_LABEL.fullmatch, cells))
    return not (is_constant or is_labels or _are_ids(cells))
