"""The pairs in a user's files. However they were saved, the same pairs come out."""

import json
import logging
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice, repeat, zip_longest
from pathlib import Path

from ablations.config.paths import names_pairs
from ablations.config.schema import DataConfig
from ablations.config.text import File, read_lines, read_text, unpacked
from ablations.data import checking, columns, fields, markup, tables
from ablations.data.languages import code_of
from ablations.errors import UserError

Pair = tuple[str, str]
"""A target with several references has each on a line of its own."""

_CHUNK, _HEAD = 8192, 200
_TALK_TAGS = "doc|url|keywords|speaker|talkid|title|description|reviewer|translator|transcript"
_TALK_TAG = re.compile(rf"(?i)</?({_TALK_TAGS})\b.*>$")
# A format is known by its suffix, or else by how its text begins.
_FORMATS = {
    "json": ("json jsonl ndjson", r'\s*\[\s*(\{\s*"|\[\s*")'),
    "sgml": ("sgm sgml", r"(?is)\s*(<(mteval|srcset|refset|tstset)\b|<doc\b.*<seg\b)"),
    "xml": ("tmx xlf xliff", r"(?i)\s*<(\?xml|!doctype|tmx|xliff|dataset)\b"),
    "gettext": ("po", r'(\s*#[^\r\n]*)*+\s*msg(id|ctxt) "'),
    "talks": ("", r"(?i)\s*(<doc\b[^<>]*>|<url>[^<>]*</url>)\s*<"),
}

log = logging.getLogger(__name__)


def read_files(
    parts: Sequence[Sequence[str | Path]], data: DataConfig, *, check: bool = False
) -> Iterator[Pair]:
    """Yield the pairs of each part in turn. A part is one file of pairs, or aligned files."""
    groups: list[list[File]] = [[Path(name) for name in part] for part in parts]
    if len(groups) > 1 and max(map(len, groups)) == 1 and _holds_one_side(groups[0][0], data):
        groups = [[path for (path,) in groups]]
    for paths in groups:
        sample, last = checking.Sample(), None
        for chunk in chunks(_without_blank_end(map(_pair, _of_part(paths, data)))):
            sample.add(chunk)
            last = chunk[-1]
            yield from chunk
        if last is None:
            raise UserError(f"{paths[0]} holds no pairs; check that it is the file you meant")
        if len(paths) > 1 and not all(last):
            log.warning(
                "%s ends in a blank line where %s has text; check that it has not lost a line",
                *(paths[1::-1] if last[0] else paths[:2]),
            )
        if check and data.check is not False:
            checking.check(sample.pairs, data, " and ".join(map(str, paths)))


def aligned(
    paths: Sequence[File], data: DataConfig, errors: str = "strict"
) -> Iterator[tuple[str, ...]]:
    """Yield the files' sentences side by side. Any may end in more blank lines than the others."""
    # Beside plain text, or by its first line alone, JSON may be what a model is to write.
    are_records = all(_is_json(path, data) for path in paths)
    if are_records:
        fields.check_order(paths, data)
    read = partial(_sentences, data=data, errors=errors, are_records=are_records)
    for row in zip_longest(*map(read, paths)):
        if None not in row:
            yield row
        elif any(row):
            sides = (enumerate(read(path), 1) for path in paths)
            counts = [max((n for n, line in side if line), default=0) for side in sides]
            other = max(range(1, len(paths)), key=lambda n: counts[n] != counts[0])
            raise UserError(
                f"{paths[0]} has {counts[0]} lines but {paths[other]} has {counts[other]}; "
                "aligned files need one line each for every pair"
            )


def chunks(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    stream = iter(pairs)
    return iter(lambda: list(islice(stream, _CHUNK)), [])


def _of_part(paths: list[File], data: DataConfig) -> Iterator[Sequence[str]]:
    """Yield each source with its references."""
    path = paths[0]
    kind, _ = _format(path, data)
    if all(_format(each, data)[0] == "gettext" for each in paths):
        return markup.read_gettext(paths, data)
    if len(paths) > 1:
        return _of_aligned(paths, data)
    if kind in ("xml", "sgml"):
        return markup.read_xml(path, data)
    readers = {"zip": _of_zip, "parquet": fields.read_parquet, "json": fields.read_json}
    return readers.get(kind, tables.read_table)(path, data)


def _format(path: File, data: DataConfig) -> tuple[str, str]:
    """Return the name of a file's format, and its first text."""
    suffix = re.sub(r"\.(gz|bz2|xz|zst)\b", "", path.name.lower()).rpartition(".")[2]
    with unpacked(path) as file:
        magic = file.read(5)
    if magic == b"PAR1\x15" or suffix == "parquet":
        return "parquet", ""
    if magic.startswith(b"PK\x03\x04"):
        return "zip", ""
    start = next(read_text(path, data.encoding, "replace"))
    for kind, (suffixes, beginning) in _FORMATS.items():
        if suffix in suffixes.split() or re.match(beginning, start):
            return kind, start
    with suppress(ValueError, RecursionError):
        if isinstance(json.loads(re.split(r"[\r\n]", start.lstrip())[0]), dict | list):
            return "json", start
    return "text", start


def _holds_one_side(path: File, data: DataConfig) -> bool:
    """Tell `[a.en, a.de, b.de]` and `[en.jsonl, de.jsonl]` from lists of files of pairs."""
    kind, start = _format(path, data)
    if kind == "json":
        return fields.side_of(path, data) is not None
    if names_pairs(path.name) or start.count("\t") > start.count("\n") / 2:
        return False
    if path.name.lower().endswith(f".{data.source.lower()}"):
        return True
    try:
        list(islice(_of_part([path], data), _HEAD))
    except UserError:
        return kind in ("text", "talks", "sgml") or "<mteval" in start
    return False


def _is_json(path: File, data: DataConfig) -> bool:
    kind, start = _format(path, data)
    return kind == "json" and (names_pairs(path.name) or start.startswith("{"))


def _sentences(path: File, data: DataConfig, errors: str, are_records: bool) -> Iterator[str]:
    kind, start = _format(path, data)
    lines = read_lines(path, data.encoding, errors)
    if are_records and (field := fields.side_of(path, data)):
        return (text.strip() for (text,) in fields.read_side(path, data, field))
    holds_both = kind == "xml" and re.search(r"(?is)<(tmx|xliff)\b|</src>\s*<ref\b", start)
    if holds_both or kind in ("zip", "parquet", "gettext"):
        raise UserError(
            f"{path} is taken as one side, but it is a file of pairs or an archive; give it alone, "
            f"or in brackets of its own, as in [[{path.name}], [other]]"
        )
    if kind in ("xml", "sgml"):
        return iter(markup.segments(lines))
    if kind == "talks":
        return (line for line in map(str.strip, lines) if not _TALK_TAG.match(line))
    return map(str.strip, lines)


def _of_aligned(paths: list[File], data: DataConfig) -> Iterator[Sequence[str]]:
    rows = aligned(paths, data)
    head = list(islice(rows, _HEAD))
    sides = [[line for line in side if line] for side in zip(*head, strict=True)]
    tabbed = [sum("\t" in x for x in side) > max(len(side) / 2, 1) for side in sides]
    for n, side in enumerate(sides[1:], 1):  # a number before a tab is no reference
        tabbed[n] = tabbed[n] and not columns.are_ids([line.partition("\t")[0] for line in side])
    if sum(map(len, sides)) > 4 and all("\t" in line for side in sides for line in side):
        raise UserError(
            f"{paths[0]} and {paths[1]} are taken as aligned, but each has a tab in every line; "
            f"if both are files of pairs, write [[{paths[0].name}], [{paths[1].name}]]"
        )
    has_header = data.header is not False and head and columns.by_name(head[0][:2], data) == (0, 1)
    rows = chain(head[1:] if has_header else head, rows)
    if not any(tabbed) or tabbed[0]:
        return rows
    # Tabs join a sentence's references, as sacreBLEU's --num-refs has them.
    return (
        [
            x
            for line, split in zip(row, tabbed, strict=True)
            for x in (line.split("\t") if split else [line])
        ]
        for row in rows
    )


def _of_zip(path: File, data: DataConfig) -> Iterator[Sequence[str]]:
    """Read a workbook, or the files that OPUS names `Books.de-en.de` and `Books.de-en.en`."""
    with unpacked(path) as file, zipfile.ZipFile(file) as archive:
        names = [x for x in archive.namelist() if not re.search(r"/$|(^|/)(\.|__MACOSX)", x)]
        if "xl/workbook.xml" in names:
            yield from tables.read_workbook(path, file, data)
            return
        suffixes = [code_of(Path(name).suffix) for name in names]
        sides = [
            [name for name in names if name.lower().endswith(f".{language.lower()}")]
            or [
                name
                for name, code in zip(names, suffixes, strict=True)
                if code == code_of(language)
            ]
            for language in (data.source, data.target)
        ]
        members = [*chain(*sides)] if all(sides) else [*filter(names_pairs, names)]
        if len(set(members)) != len(members) or len(members) != (2 if all(sides) else 1):
            raise UserError(
                f"{path} has no single file for each of {data.source} and {data.target} among "
                f'{columns.shown(names)}; check "data.source" and "data.target", or unpack it'
            )
        archive.filename = str(path)  # for messages
        yield from _of_part([zipfile.Path(archive, name) for name in members], data)


def _pair(cells: Sequence[str]) -> Pair:
    """Join a source's references, which then hold no tab. A line break in a cell is a space."""
    if len(cells) == 2 and "\n" not in cells[0] and "\n" not in cells[1]:
        return cells[0].strip(), cells[1].strip()
    source, *targets = (" ".join(filter(None, map(str.strip, x.split("\n")))) for x in cells)
    targets = [*filter(None, targets)]
    return source, "\n".join(x.replace("\t", " ") if len(targets) > 1 else x for x in targets)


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
