"""Pairs from records with named fields: JSON Lines, a JSON array, and Parquet."""

import json
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import chain, islice
from typing import Any

from ablations.config.schema import DataConfig
from ablations.config.text import File, read_lines, read_text, unpacked
from ablations.data import columns
from ablations.errors import UserError, require

Records = Iterator[tuple[int, dict[str, Any]]]
"""Each record comes with the number of its line or row."""

_HEAD = 200


def read_json(path: File, data: DataConfig) -> Iterator[Sequence[str]]:
    return _texts(path, _json_records(path, data), data)


def read_side(path: File, data: DataConfig, field: str) -> Iterator[Sequence[str]]:
    return _texts(path, _json_records(path, data), data, [field])


def side_of(path: File, data: DataConfig) -> str | None:
    """Return the field that holds the sentence, if the file has one language and not pairs."""
    names, rows = _table(list(islice(_json_records(path, data), _HEAD)))
    if columns.by_name(names, data) or columns.numbers(data):
        return None
    texts = [names[n] for n in columns.with_sentences(rows, len(names))]
    called = [name for name in texts if name.lower() in ("text", "sentence")]
    if len(texts) > 1 and len(called) == 1 and not columns.has_role(texts):
        return called[0]
    return texts[0] if len(texts) == 1 else None


def check_order(paths: Sequence[File], data: DataConfig) -> None:
    """Refuse files of one language each that have the same ids in different orders."""
    totals, differ = [0] * len(paths), False
    for records in zip(*(_json_records(path, data) for path in paths), strict=False):
        if None in (ids := [record.get("id") for _, record in records]):
            return
        totals = [total + hash(str(each)) for total, each in zip(totals, ids, strict=True)]
        differ |= len(set(map(str, ids))) > 1
    if differ and len(set(totals)) == 1:
        raise UserError(
            f"{paths[0]} and {paths[1]} have the same ids in different orders; sort both by id"
        )


def read_parquet(path: File, data: DataConfig) -> Iterator[Sequence[str]]:
    require("pyarrow", "pyarrow", f"reading {path.name}")
    import pyarrow.parquet

    def records() -> Records:
        with unpacked(path) as file:
            try:
                batches = pyarrow.parquet.ParquetFile(file).iter_batches(4096)
                rows = chain.from_iterable(batch.to_pylist() for batch in batches)
                yield from enumerate(map(_flat, rows), 1)
            except (pyarrow.ArrowException, UnicodeError) as error:
                raise UserError(f"{path} is not valid Parquet ({error}); get it again") from None

    return _texts(path, records(), data)


def _json_records(path: File, data: DataConfig) -> Records:
    import ijson

    start, number = next(read_text(path, data.encoding)), 0
    # The lines of JSON Lines may be lists too, but of texts, and there are several.
    is_one_line = ".jsonl" not in path.name and re.fullmatch(r"\s*\[[^\r\n]*\s*", start)
    is_array = is_one_line or re.match(r"\s*\[(\s*[\[{\]]|[ \t]*[\r\n])", start)
    try:
        if is_array:
            text = ijson.from_iter(map(str.encode, filter(None, read_text(path, data.encoding))))
            for number, item in enumerate(ijson.items(text, "item"), 1):
                if item:
                    yield number, _flat(item)
            return
        for number, line in enumerate(read_lines(path, data.encoding), 1):
            if line.strip():
                # Not strict, which would refuse a tab or carriage return inside a sentence.
                yield number, _flat(json.loads(line, strict=False, parse_int=str, parse_float=str))
    except (ValueError, RecursionError, ijson.JSONError):
        example = json.dumps({data.source: "...", data.target: "..."})
        if is_array:
            raise UserError(
                f"{path}: not valid JSON after {number} item(s); expected [{example}, ...]"
            ) from None
        raise UserError(
            f"{path}:{number}: expected one JSON object a line, such as {example}, or an array"
        ) from None


def _flat(record: Any, prefix: str = "") -> dict[str, Any]:
    """Flatten a record, so that `{"translation": {"en": ...}}` has the field `translation.en`."""
    if not isinstance(record, dict):
        record = dict(enumerate(record if isinstance(record, list) else [record], 1))
    flat: dict[str, Any] = {}
    for name, value in record.items():
        if isinstance(value, list) and value and isinstance(value[0], tuple):  # Parquet's maps
            value = dict(value)
        flat |= (
            _flat(value, f"{prefix}{name}.")
            if isinstance(value, dict)
            else {f"{prefix}{name}": value}
        )
    return flat


def _table(head: list[tuple[int, dict[str, Any]]]) -> tuple[list[str], columns.Rows]:
    names = list(dict.fromkeys(name for _, record in head for name in record))
    return names, [[str(record.get(name) or "") for name in names] for _, record in head]


def _texts(
    path: File, records: Records, data: DataConfig, wanted: list[str] | None = None
) -> Iterator[list[str]]:
    if not (head := list(islice(records, _HEAD))):
        return
    names, rows = _table(head)
    place = f"{path}:{head[0][0]}"
    wanted = wanted or [names[n] for n in columns.choose(names, rows, data, place, in_order=False)]

    def text(number: int, name: str, value: Any) -> str:
        try:
            if value is None or type(value) in (int, float, Decimal):
                return "" if value is None else str(value)
            return (value if isinstance(value, bytes) else value.encode()).decode()
        except (AttributeError, UnicodeError):
            problem = "is missing" if value is ... else "is not text"
            raise UserError(
                f'{path}:{number}: "{name}" {problem}; fix the record, or set "data.columns"'
            ) from None

    for number, record in chain(head, records):
        texts = [text(number, wanted[0], record.get(wanted[0], ...))]
        for name in wanted[1:]:
            value = record.get(name, ...)
            texts += [
                text(number, name, x) for x in (value if isinstance(value, list) else [value])
            ]
        yield texts
