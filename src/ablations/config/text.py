"""Bytes as lines of text, however they were packed and saved.

Only a line feed ends a line. `splitlines()` and Python's text files also break at a lone carriage
return, U+0085 or U+2028, which real corpora hold, and then two aligned files slip apart.
"""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources.abc import Traversable as File
from typing import IO, Any

from ablations.errors import UserError

MAX_LINE = 1_000_000
"""This counts characters. The longest lines of WMT14 have a few tens of thousands."""

_BLOCK = 2**19  # below MAX_LINE, so only a line that spans blocks can be too long
_SAMPLE, _SURROGATES = 2**15, range(0xD8, 0xE0)
_RESAVE = "save it as UTF-8"
_ADVICE = f'{_RESAVE}, or set "data.encoding" to its encoding, such as cp1252'


@contextmanager
def unpacked(path: File) -> Iterator[IO[bytes]]:
    """Open the bytes of a file or of a zip's member, through gzip, bzip2, xz or Zstandard."""
    from xopen import xopen

    with _reading(path), path.open("rb") as file:
        # Without a name, xopen goes by the content. Browsers unpack a .gz and keep its name.
        raw: Any = getattr(file, "raw", file)
        raw.name = ""
        with xopen(file, "rb", threads=0) as content:
            yield content


def read_text(path: File, encoding: str | None = None, errors: str = "strict") -> Iterator[str]:
    """Yield a corpus file's text in blocks. `encoding` is for one that is not Unicode."""
    with unpacked(path) as file:
        sample = file.read(_SAMPLE)
        # One setting serves all of a study's files, and must not garble those that are fine.
        while encoding and sample.isascii() and (later := file.read(_SAMPLE)):
            sample = later
        sample += file.read(_SAMPLE)  # so that what ended the search is not at the very end
    with unpacked(path) as file:
        yield from _decoded(file, str(path), _encoding_of(sample, encoding), errors, _ADVICE)


def read_lines(path: File, encoding: str | None = None, errors: str = "strict") -> Iterator[str]:
    """Yield a corpus file's lines without their ends."""
    return _lines(read_text(path, encoding, errors), str(path))


def decode_lines(content: bytes, source: str) -> list[str]:
    """Return all the lines of something small, such as stdin. `source` names it in errors."""
    encoding = _encoding_of(content[: 2 * _SAMPLE], None)
    return list(_lines(_decoded(io.BytesIO(content), source, encoding, "strict", _RESAVE), source))


@contextmanager
def _reading(path: File) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each unpacker and each parser of bytes has errors of its own
        if reason := getattr(error, "strerror", None):
            raise UserError(f"{path}: {reason}; check the path and its permissions") from None
        raise UserError(f"{path} is damaged or cut off ({error}); get it again") from None


def _encoding_of(sample: bytes, stated: str | None) -> str:
    """Return the Unicode encoding that the sample is in, or else the stated one."""
    from charset_normalizer import from_bytes

    # Nearly any bytes are valid UTF-16, but without a mark only text that has zero bytes is.
    has_zeros = sample.count(0) > len(sample) / 100
    allowed = ["utf_16", "utf_32", *(["utf_16_le", "utf_16_be"] if has_zeros else ["utf_8"])]
    # A full sample may end inside a character. These places are between two in every encoding.
    ends = range(len(sample), _SAMPLE, -4) if len(sample) == 2 * _SAMPLE else ()
    end = next((n for n in ends if sample[n - 1] < 0x80 and sample[n - 2] not in _SURROGATES), None)
    found = from_bytes(sample[:end], cp_isolation=allowed, threshold=9).best()
    if not found or (sample.isascii() and not has_zeros):  # ISO-2022-JP's bytes are ASCII
        return stated or "utf-8"
    return found.encoding.replace("_", "-")


def _decoded(
    file: IO[bytes], source: str, encoding: str, errors: str, advice: str
) -> Iterator[str]:
    decoder, done, block = codecs.getincrementaldecoder(encoding)(errors), 0, file.read(_BLOCK)
    if block.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")) or (
        block[257:262] == b"ustar" and b"\0" in block[:257]
    ):
        raise UserError(f"{source} is an archive or a workbook; unpack it, or save it as CSV")
    while True:
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:
            valid = getattr(error, "object", b"")[: getattr(error, "start", 0)]
            line = done + 1 + valid.decode(encoding, "replace").count("\n")
            raise UserError(f"{source}:{line}: not valid {encoding.upper()}; {advice}") from None
        if not done and text.count("\0") > len(text) / 100:
            raise UserError(f"{source}:1: not {encoding.upper()} text; {advice}")
        yield text if done else text.removeprefix("\ufeff")
        if not block:
            return
        done, block = done + text.count("\n"), file.read(_BLOCK)


def _lines(blocks: Iterator[str], source: str) -> Iterator[str]:
    done, rest, end = 0, "", ""
    for block in blocks:
        text = rest + block
        # A file with no line feed at all is from a program for the old Macintosh.
        end = end or ("\r" if "\n" not in text and text.count("\r") > 1 else "\n")
        *lines, rest = text.split(end)
        if len(lines[0] if lines else rest) > MAX_LINE:
            raise UserError(
                f"{source}:{done + 1}: the line is over the limit of {MAX_LINE:,} characters; "
                "give one sentence a line"
            )
        if "\r" in text or "\ufeff" in text:  # files joined by `cat` keep their marks
            lines = [line.rstrip("\r").lstrip("\ufeff") for line in lines]
        yield from lines
        done += len(lines)
    if rest.strip("\ufeff\x1a"):
        yield rest.removesuffix("\x1a").rstrip("\r").lstrip("\ufeff")  # 0x1A is DOS's end of file
