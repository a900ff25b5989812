"""The pairs in a user's files. However they were saved, the same pairs come out."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, repeat, zip_longest
from pathlib import Path

from ablations.config.schema import DataConfig
from ablations.config.text import read_lines, unpacked
from ablations.data import columns, sgml
from ablations.data.fields import read_json_lines, read_parquet
from ablations.data.languages import code_of
from ablations.data.tables import read_table
from ablations.errors import UserError

Pair = tuple[str, str]

_CHUNK = 8192

log = logging.getLogger(__name__)


def read_files(parts: Iterable[Sequence[str | Path]], data: DataConfig) -> Iterator[Pair]:
    """Yield the pairs of each part in turn, read as `data` says. A part is one file or two."""
    for part in parts:
        paths, pair = [Path(name) for name in part], None
        pairs = _of_one_file(paths[0], data) if len(paths) == 1 else _of_two_files(paths, data)
        for pair in _without_blank_end(pairs):
            yield pair
        if pair is None:
            raise UserError(f"{paths[0]} holds no pairs; check that it is the file you meant")
        if len(paths) == 2 and not all(pair):
            log.warning(
                "%s ends in a blank line where %s has text; check that it has not lost a line",
                *(paths[::-1] if pair[0] else paths),
            )


def aligned(
    source: Path, target: Path, encoding: str | None = None, errors: str = "strict"
) -> Iterator[Pair]:
    """Pair two files line by line. Either may end in more blank lines than the other."""
    sides = (_sentences(path, encoding, errors) for path in (source, target))
    for left, right in zip_longest(*sides):
        if left is not None and right is not None:
            yield left, right
        elif left or right:
            counts = [_count_lines(path, encoding, errors) for path in (source, target)]
            raise UserError(
                f"{source} has {counts[0]} lines but {target} has {counts[1]}; "
                "aligned files need one line each for every pair"
            )


def chunks(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    stream = iter(pairs)
    return iter(lambda: list(islice(stream, _CHUNK)), [])


def _sentences(path: Path, encoding: str | None, errors: str) -> Iterator[str]:
    lines = read_lines(path, encoding, errors)
    first = list(islice(lines, 1))
    lines = chain(first, lines)
    if _suffix(path) in ("sgm", "sgml") or any(map(sgml.begins, first)):
        return iter(sgml.segments(lines))
    return map(str.strip, lines)


def _of_two_files(paths: list[Path], data: DataConfig) -> Iterator[Pair]:
    source, target = paths
    wanted = code_of(data.source), code_of(data.target)
    if wanted[0] != wanted[1] and tuple(map(_language_in_name, paths)) == wanted[::-1]:
        raise UserError(
            f"{source} comes first, but the source language is {data.source}; "
            'swap the two files, or "data.source" and "data.target"'
        )
    pairs = aligned(source, target, data.encoding)
    head = list(islice(pairs, 100))
    filled = [side for pair in head for side in pair if side]
    if len(filled) > 4 and all("\t" in side for side in filled):
        raise UserError(
            f"{source} and {target} are taken as aligned, but each has a tab in every line; "
            f"if both are files of pairs, write [[{source.name}], [{target.name}]]"
        )
    has_header = data.header is not False and head and columns.by_name(head[0], data) == (0, 1)
    return chain(head[1:] if has_header else head, pairs)


def _of_one_file(path: Path, data: DataConfig) -> Iterator[Pair]:
    with unpacked(path) as file:
        is_parquet = file.read(5) == b"PAR1\x15" or _suffix(path) == "parquet"
    if is_parquet:
        pairs = read_parquet(path, data)
    elif _suffix(path) in ("jsonl", "json", "ndjson") or _begins_with_json(path, data):
        pairs = read_json_lines(path, data)
    else:
        pairs = read_table(path, data)
    return ((_one_line(source), _one_line(target)) for source, target in pairs)


def _one_line(cell: str) -> str:
    if "\n" not in cell:
        return cell.strip()
    return " ".join(filter(None, map(str.strip, cell.split("\n"))))


def _begins_with_json(path: Path, data: DataConfig) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(next(read_lines(path, data.encoding), "")), dict | list)
    return False


def _suffix(path: Path) -> str:
    words = [word for word in path.name.lower().split(".") if word not in ("gz", "bz2", "xz")]
    return words[-1] if words else ""


def _language_in_name(path: Path) -> str:
    """Return the language in a name: `de` for `train.de`, `train.de.gz` or `train.de.txt`."""
    return code_of(_suffix(Path(path.name.replace(".txt", ""))))


def _without_blank_end(pairs: Iterable[Pair]) -> Iterator[Pair]:
    blank = 0
    for pair in pairs:
        if not pair[0] and not pair[1]:
            blank += 1
            continue
        if blank:
            yield from repeat(("", ""), blank)
            blank = 0
        yield pair


def _count_lines(path: Path, encoding: str | None, errors: str) -> int:
    """Count the lines up to the last that is not blank."""
    lines = enumerate(_sentences(path, encoding, errors), 1)
    return max((number for number, line in lines if line), default=0)
