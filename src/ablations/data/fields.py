"""Pairs from records with named fields: JSON Lines and Parquet."""

import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ablations.config.schema import DataConfig
from ablations.config.text import read_lines, unpacked
from ablations.data import columns
from ablations.errors import UserError, require

Records = Iterator[tuple[int, dict[str, Any]]]
"""Each record comes with the number of its line or row."""


def read_json_lines(path: Path, data: DataConfig) -> Iterator[tuple[str, str]]:
    def records() -> Records:
        for number, line in enumerate(read_lines(path, data.encoding), 1):
            if not line.strip():
                continue
            try:
                # Not strict, which would refuse a tab or carriage return inside a sentence.
                record = json.loads(line, strict=False, parse_int=str, parse_float=str)
                if isinstance(record, list) and not any(isinstance(x, dict) for x in record):
                    record = {str(n): value for n, value in enumerate(record, 1)}
                fields = _flat(record)
            except (ValueError, AttributeError, RecursionError):
                example = json.dumps({data.source: "...", data.target: "..."})
                raise UserError(
                    f"{path}:{number}: expected one JSON object a line, such as {example}"
                ) from None
            yield number, fields

    return _pairs(path, records(), data)


def read_parquet(path: Path, data: DataConfig) -> Iterator[tuple[str, str]]:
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

    return _pairs(path, records(), data)


def _flat(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten a record, so that `{"translation": {"en": ...}}` has the field `translation.en`."""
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


def _pairs(path: Path, records: Records, data: DataConfig) -> Iterator[tuple[str, str]]:
    if not (head := list(islice(records, 200))):
        return
    names = list(dict.fromkeys(name for _, record in head for name in record))
    rows = [[str(record.get(name) or "") for name in names] for _, record in head]
    chosen = columns.choose(names, rows, data, path, head[0][0], in_order=False)
    source, target = (names[n] for n in chosen)

    def text(number: int, record: dict[str, Any], name: str) -> str:
        value = record.get(name, ...)
        try:
            if value is None or type(value) in (int, float):
                return "" if value is None else str(value)
            return (value if isinstance(value, bytes) else value.encode()).decode()
        except (AttributeError, UnicodeError):
            problem = "is missing" if value is ... else "is not text"
            raise UserError(
                f'{path}:{number}: "{name}" {problem}; fix the record, or set "data.columns"'
            ) from None

    for number, record in chain(head, records):
        yield text(number, record, source), text(number, record, target)
