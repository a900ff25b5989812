"""The `data` section. Its defaults are frozen; see `schema`.

A key that names files has two forms. As written it holds paths. Once a study is planned it is
*pinned*: it holds a digest of what the files contain, and nothing of where they are.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, TypeGuard

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter

from ablations.config.values import Conflict, Count, Real, Section
from ablations.tokens import MAX_PIECES

Parts = tuple[tuple[str, ...], ...]
"""A set's files. Each part is two aligned files, or one file of pairs."""

SPLITS = ("train", "dev", "test")
FILE_KEYS = (*SPLITS, "subwords")
READING_KEYS = ("columns", "header", "delimiter", "quoted", "encoding")
"""They say how files become pairs. The pairs are what counts, so pinning resets them."""

PIN = "sha256:"
_FILE_OF_PAIRS = re.compile(r".*\.(tsv|csv|jsonl?|ndjson|parquet)(\.(gz|bz2|xz))?", re.IGNORECASE)


def is_pinned(value: object) -> TypeGuard[str]:
    """A SentencePiece model's pin ends in its size, which plans then know without the file."""
    return isinstance(value, str) and bool(re.fullmatch(PIN + r"[0-9a-f]{16}(-\d{1,9})?", value))


def anchored(value: Any, folder: Path) -> Any:
    """The value of a key that names files, with its relative paths starting from `folder`."""
    if isinstance(value, list | tuple):
        return [anchored(item, folder) for item in value]
    if isinstance(value, str) and value.strip() and not is_pinned(value) and _truth(value) is None:
        return str(folder / os.path.expanduser(value))  # noqa: PTH111
    return value


def _truth(value: Any) -> bool | None:
    with suppress(ValueError):
        return TypeAdapter(bool).validate_python(value)
    return None


def _path(value: Any) -> str:
    if not isinstance(value, str | Path) or not str(value).strip() or "\0" in str(value):
        raise ValueError("Input should be a path, or for a corpus a list such as [a.en, a.de]")
    return str(Path(os.path.expanduser(value)).absolute())  # noqa: PTH111


def _file(value: Any) -> str | None:
    return value if value is None or is_pinned(value) else _path(value)


def _parts(value: Any) -> Parts | str | None:
    if value is None or is_pinned(value):
        return value
    items = value if isinstance(value, list | tuple) else [value]
    is_flat = not any(isinstance(item, list | tuple) for item in items)
    if is_flat and len(items) == 2 and not all(_FILE_OF_PAIRS.fullmatch(str(x)) for x in items):
        items = [items]
    parts = [item if isinstance(item, list | tuple) else [item] for item in items]
    if not parts or not all(len(part) in (1, 2) for part in parts):
        raise ValueError("Input should be a file of pairs, two aligned files, or a list of those")
    return tuple(tuple(map(_path, part)) for part in parts)


def _test(value: Any) -> Parts | str | bool:
    truth = _truth(value)
    return _parts(value) or False if truth is None else truth


def _columns(value: Any) -> Any:
    def is_column(item: Any) -> bool:
        return item >= 1 if type(item) is int else isinstance(item, str) and bool(item.strip())

    if value is not None and not (
        isinstance(value, list | tuple)
        and len(value) == 2
        and all(map(is_column, value))
        and value[0] != value[1]
    ):
        raise ValueError("Input should be two names or numbers from 1, such as [english, german]")
    return value


def _language(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z][\w-]{0,31}", value):
        raise ValueError("Input should be a language code, such as fr or zh-TW")
    return value


def _encoding(value: str) -> str:
    try:
        "a".encode(value)
    except (LookupError, ValueError):
        raise ValueError("Input should name an encoding, such as cp1252") from None
    return value


def _delimiter(value: str) -> str:
    value = "\t" if value in ("tab", r"\t") else value
    if len(value) != 1 or value in '"\r\n':
        raise ValueError('Input should be tab, or one character such as ";"')
    return value


Language = Annotated[str, AfterValidator(_language)]


class DataConfig(Section):
    corpus: Literal["wmt14", "multi30k", "toy"] | None = "wmt14"
    train: Annotated[Parts | str | None, BeforeValidator(_parts)] = None
    dev: Annotated[Parts | str | None, BeforeValidator(_parts)] = None
    test: Annotated[bool | Parts | str, BeforeValidator(_test)] = True
    source: Language = "en"
    target: Language = "de"
    columns: Annotated[tuple[int | str, int | str] | None, BeforeValidator(_columns)] = None
    header: bool | None = None
    delimiter: Annotated[str, AfterValidator(_delimiter)] | None = None
    quoted: bool | None = None
    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    dev_size: Count | None = None
    tokenizer: Literal["13a", "intl", "char", "zh", "ja-mecab", "ko-mecab", "none"] | None = None
    vocab_size: Annotated[Count, Field(ge=8)] = 37000
    subwords: Annotated[str | None, BeforeValidator(_file)] = None
    max_length: Annotated[
        Count, Field(ge=2), BeforeValidator(lambda x: MAX_PIECES if x is None else x)
    ] = MAX_PIECES
    max_ratio: Annotated[Real, Field(ge=1)] | None = None
    train_fraction: Annotated[Real, Field(gt=0, le=1)] = 1.0
    concat: Count = 1

    @property
    def synthetic(self) -> bool:
        return self.corpus == "toy"

    def label(self) -> str:
        """The corpus, as a table's title names it: `toy (synthetic)`."""
        remarks = ["synthetic"] if self.synthetic else []
        if self.corpus and self.dev:
            remarks.append("own dev set")
        if self.corpus and not isinstance(self.test, bool):
            remarks.append("own test set")
        if self.concat > 1:
            remarks.append(f"concatenated, {self.concat} pairs to a line")
        name = self.corpus or f"own {self.source}-{self.target} corpus"
        return f"{name} ({'; '.join(remarks)})" if remarks else name

    def conflicts(self) -> Iterator[Conflict]:
        if self.corpus and self.train:
            yield (
                ("data.corpus", "data.train"),
                '"data.corpus" and "data.train" are both set; keep one of them',
            )
        if not self.corpus and not self.train:
            yield (
                ("data.corpus", "data.train"),
                'there is nothing to train on; set "data.corpus" or "data.train"',
            )
        if self.corpus and self.source == self.target:
            yield (
                ("data.source", "data.target", "data.corpus"),
                f'"data.source" and "data.target" are both "{self.source}"; set both to swap them',
            )
        if self.corpus and {self.source, self.target} != {"en", "de"}:
            yield (
                ("data.source", "data.target", "data.corpus"),
                f'{self.corpus} has only en and de for "data.source" and "data.target"; '
                f'for {self.source}-{self.target}, give your own files in "data.train"',
            )
