"""Finding the source and the target among the columns of a table or the fields of a record."""

import logging
import re
from collections.abc import Sequence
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
_TAG = re.compile(r"(?i:[a-z]{2,3})(-(?i:[a-z]{2}|[a-z]{4}|\d{3})|_[A-Z]{2}|_[A-Z][a-z]{3})+")
# Numbers, dates, ids, addresses, and the credit that Tatoeba puts beside each pair.
_NO_SENTENCE = re.compile(r"[\d\W]*|(?=.*[\d/_])[!-~]*+(?<![.!?])|https?://\S+|CC-BY .*")
_LABEL = re.compile(r"[\w-]+( [\w-]+){0,2}", re.ASCII)

Rows = Sequence[Sequence[str]]
Chosen = tuple[int, ...]
"""These are the source's column, then one for each reference."""

log = logging.getLogger(__name__)


def by_name(names: Sequence[str], data: DataConfig) -> Chosen | None:
    """Return the columns that `data.columns` names, or else those named for a language or role."""
    if data.columns and not numbers(data):
        return _one_each([_called(names, column) for column in data.columns])
    languages = data.source, data.target
    return (
        _one_each([_called(names, language) for language in languages])
        or _one_each([_named_for(names, language) for language in languages])
        or _by_role(names)
        or _one_each([_tagged(names, language) for language in languages])
        or _by_plain_name(names, data)
    )


def _by_plain_name(names: Sequence[str], data: DataConfig) -> Chosen | None:
    """Two columns may be headed `English (United States)` or `Source language`."""
    plain = [re.sub(r"(?i) (\(.*\)|language)\s*$", "", name) for name in names]
    return by_name(plain, data) if len(names) == 2 and plain != [*names] else None


def numbers(data: DataConfig) -> Chosen | None:
    """Return the columns, counted from 0, if `data.columns` numbers them all."""
    found = tuple(column - 1 for column in data.columns or () if isinstance(column, int))
    return found if data.columns and len(found) == len(data.columns) else None


def is_header(cells: Sequence[str], data: DataConfig) -> bool:
    """Return whether a row that names no side is still no pair: `1, 2`, or `id, text, text2`."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    # "English, Englisch" and "Text, Text" are pairs.
    distinct = {code_of(x) if is_language(x) else x.casefold() for x in filter(_is_heading, filled)}
    if not data.columns:  # so is "To, Zu", although those are the codes of Tongan and Zulu
        stated = {"id", code_of(data.source), code_of(data.target)}
        distinct = {x for x in distinct if x in stated or not (len(x) == 2 and is_language(x))}
    return len(filled) > 1 and (_is_numbering(filled) or len(distinct) > 1)


def choose(
    names: Sequence[str] | None, rows: Rows, data: DataConfig, place: str, *, in_order: bool = True
) -> Chosen:
    """Choose the columns from the first few rows, which begin at `place`.

    `in_order` is whether the source comes first if nothing else tells. A record has no order.
    """
    width = len(names) if names else max(map(len, rows))
    if found := numbers(data):
        if max(found) >= width:
            raise UserError(f'{place}: there are only {width} columns; fix "data.columns"')
        return found
    found = by_name(names, data) if names else None
    if data.columns:
        wanted = " and ".join(map(str, data.columns))
        return found or _refuse(place, f"no column for each of {wanted}", names or rows[0])
    texts = with_sentences(rows, width)
    if not (names and found):
        found = _by_content(names, rows, width, texts, place)
        return _ordered(found, names, place, in_order) if names else found
    # "id" is also the code of Indonesian, and "source" may say where a pair is from.
    has_other_text = found == _by_role(names) and set(texts) - set(found)
    for n in found:
        if n not in texts and (has_other_text or names[n].casefold() == "id"):
            _refuse(place, f'no text in the column "{names[n]}"', names)
    stems = [re.sub(r"[\d\W_]+$", "", name.casefold()) for name in names]
    for n in (n for n in texts if n not in found and stems[n] == stems[found[1]]):
        message = (
            '%s: "%s" is left out; to score it as a further reference, add it to "data.columns"'
        )
        log.warning(message, place, names[n])
    return found


def _by_content(
    names: Sequence[str] | None, rows: Rows, width: int, texts: list[int], place: str
) -> Chosen:
    if width == 2:
        ids = [len(cells := _cells(rows, n)) > 2 and are_ids(cells) for n in (0, 1)]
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


def _ordered(found: Chosen, names: Sequence[str], place: str, in_order: bool) -> Chosen:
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


def shown(cells: Sequence[str]) -> str:
    return ", ".join(repr(cell[:30]) for cell in cells[:12])


def _refuse(place: str, problem: str, cells: Sequence[str]) -> NoReturn:
    raise UserError(
        f'{place}: there is {problem} among {shown(cells)}; check "data.source" and "data.target", '
        'or set "data.columns" to two names or numbers, such as [1, 2], and perhaps "data.header"'
    )


def _by_role(names: Sequence[str]) -> Chosen | None:
    """A name that is only a role, as `src` is, comes before `src_prompt` and `src_id`."""
    found = _in_roles(names)
    return _one_each([[n for n in x if len(_essence(names[n])) == 1] or x for x in found])


def _in_roles(names: Sequence[str]) -> list[list[int]]:
    return [
        [n for n, x in enumerate(names) if _essence(x) & role and _is_heading(x)] for role in _ROLES
    ]


def has_role(names: Sequence[str]) -> bool:
    return any(_in_roles(names))


def _is_numbering(names: Sequence[str]) -> bool:
    """Return whether the names only count the columns, as `1, 2`, `0, 1` and `V1, V2` do."""
    stem = names[0][:-1]
    return " " not in stem and any(
        list(names) == [f"{stem}{first + n}" for n in range(len(names))] for first in (0, 1)
    )


def _one_each(found: list[list[int]]) -> Chosen | None:
    chosen = tuple(each[0] for each in found if len(each) == 1)
    return chosen if len(set(chosen)) == len(found) else None


def _called(names: Sequence[str], column: int | str) -> list[int]:
    if isinstance(column, int):
        return [column - 1] if column <= len(names) else []
    plain, wanted = [name.strip().casefold() for name in names], column.strip().casefold()
    nested = [n for n, name in enumerate(plain) if name == f"translation.{wanted}"]
    return nested or [n for n, name in enumerate(plain) if name == wanted]


def _named_for(names: Sequence[str], language: str) -> list[int]:
    essences = (_essence(name) - _REGIONS - _ROLES[0] - _ROLES[1] for name in names)
    codes = [set(map(code_of, words)) if len(words) < 4 else set() for words in essences]
    return [n for n, name in enumerate(names) if codes[n] == {code_of(language)} and is_bare(name)]


def _tagged(names: Sequence[str], language: str) -> list[int]:
    """A tag such as `fr-CA` counts last, since `de-mt` may be a machine's translation."""
    tags = {n: name for n, name in enumerate(names) if _TAG.fullmatch(name.strip())}
    return [n for n, tag in tags.items() if code_of(tag) == code_of(language)]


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


def are_ids(cells: list[str]) -> bool:
    return all(map(_NO_SENTENCE.fullmatch, cells))


def with_sentences(rows: Rows, width: int) -> list[int]:
    """Return the columns that hold text, and not ids, labels or one value throughout."""

    def holds_sentences(cells: list[str]) -> bool:
        is_constant = len(cells) > 2 and len(set(cells)) == 1
        is_labels = len(set(cells)) <= len(cells) / 3 and all(map(_LABEL.fullmatch, cells))
        return not (is_constant or is_labels or are_ids(cells))

    return [n for n in range(width) if holds_sentences(_cells(rows, n))]
