"""Bytes as lines of text, however they were packed and saved.

Only a line feed ends a line. `splitlines()` and Python's text files also break at a lone carriage
return, U+0085 or U+2028, which real corpora hold, and then two aligned files slip apart.
"""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ablations.errors import UserError

MAX_LINE = 1_000_000
"""This counts characters. The longest lines of WMT14 have a few tens of thousands."""

_BLOCK = 2**19  # below MAX_LINE, so only a line that spans blocks can be too long
_UNPACKERS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16's, with which it begins
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_RESAVE = "save it as UTF-8"


@contextmanager
def unpacked(path: Path) -> Iterator[IO[bytes]]:
    """Open the file's bytes, through gzip, bzip2 or xz if it begins as they do."""
    try:
        with path.open("rb") as file:
            start = file.peek(10)
            unpack = next((f for magic, f in _UNPACKERS.items() if re.match(magic, start)), None)
            yield unpack(file) if unpack else file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if reason := getattr(error, "strerror", None):
            raise UserError(f"{path}: {reason}; check the path and its permissions") from None
        raise UserError(f"{path} is damaged or cut off ({error}); get it again") from None


def read_lines(path: Path, encoding: str | None = None, errors: str = "strict") -> Iterator[str]:
    """Yield a corpus file's lines without their ends. `encoding` is for one that is not Unicode."""
    if encoding and _is_certainly_utf8(path):
        encoding = None
    advice = f'{_RESAVE}, or set "data.encoding" to its encoding, such as cp1252'
    with unpacked(path) as file:
        yield from _lines(file, str(path), encoding, errors, advice)


def decode_lines(content: bytes, source: str) -> list[str]:
    """Return all the lines of something small, such as stdin. `source` names it in errors."""
    return list(_lines(io.BytesIO(content), source, None, "strict", _RESAVE))


def _lines(
    file: IO[bytes], source: str, encoding: str | None, errors: str, advice: str
) -> Iterator[str]:
    block = file.read(_BLOCK)
    if block.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x28\xb5\x2f\xfd")) or (
        block[257:263] in (b"ustar\0", b"ustar ") and b"\0" in block[:257]
    ):
        raise UserError(f"{source} is an archive or a workbook; unpack it, or save it as CSV")
    encoding = _evident_encoding(block) or encoding or "utf-8"
    decoder = codecs.getincrementaldecoder(encoding)(errors)
    done, rest, end = 0, "", ""
    while True:
        try:
            text = rest + decoder.decode(block, final=not block)
        except UnicodeError as error:
            valid = getattr(error, "object", b"")[: getattr(error, "start", 0)]
            line = done + 1 + valid.decode(encoding, "replace").count(end or "\n")
            raise UserError(f"{source}:{line}: not valid {encoding.upper()}; {advice}") from None
        if not end:
            if text.count("\0") > len(text) / 100:
                raise UserError(f"{source}:1: not {encoding.upper()} text; {advice}")
            # A file with no line feed at all is from a program for the old Macintosh.
            end = "\r" if "\n" not in text and text.count("\r") > 1 else "\n"
        *lines, rest = text.split(end)
        if len(lines[0] if lines else rest) > MAX_LINE:
            raise UserError(
                f"{source}:{done + 1}: the line is over the limit of {MAX_LINE:,} characters; "
                "give one sentence a line"
            )
        if not block and rest.strip("\ufeff\x1a"):
            lines.append(rest.removesuffix("\x1a"))  # DOS's end of file
        if "\r" in text or "\ufeff" in text:  # files joined by `cat` keep their marks
            lines = [line.rstrip("\r").lstrip("\ufeff") for line in lines]
        yield from lines
        if not block:
            return
        done, block = done + len(lines), file.read(_BLOCK)


def _evident_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # UTF-16 without a mark: spaces and line ends have a zero byte, always on the same side.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) / 20, 10 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _is_certainly_utf8(path: Path) -> bool:
    """One setting serves all of a study's files, and must not garble those that are fine."""
    decoder, beyond_ascii = codecs.getincrementaldecoder("utf-8")(), False
    with unpacked(path) as file:
        try:
            while block := file.read(_BLOCK):
                beyond_ascii |= not decoder.decode(block).isascii()
        except UnicodeError:
            return False
    return beyond_ascii
