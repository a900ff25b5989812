import bz2
import gzip
import lzma
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ablations import UserError
from ablations.config import text
from ablations.config.text import MAX_LINE, decode_lines, read_lines

LINES = ["Größe\rund\x85mehr\u2028als\x0cdas", "", "走吧 😀", "NA"]
CLEAN = "".join(f"{line}\n" for line in LINES)


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize(
    "saved",
    [
        *(CLEAN.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-be")),
        CLEAN.replace("\n", "\r\n").encode("utf-16-le"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\n\ufeff").encode(),
        CLEAN[:-1].encode(),
    ],
)
def test_lines_are_the_same_however_they_were_saved(tmp_path, saved, pack):
    (tmp_path / "file").write_bytes(pack(saved))
    assert list(read_lines(tmp_path / "file")) == LINES


@given(
    st.lists(st.text("aä走😀 \x85\u2028", max_size=9), min_size=1),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.integers(4, 30),
)
def test_blocks_may_end_anywhere(lines, end, encoding, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_BLOCK", block)
        assert decode_lines("".join(x + end for x in lines).encode(encoding), "stdin") == lines


def test_carriage_returns_end_lines_only_where_nothing_else_does():
    assert decode_lines(b"a\rb\rc\r", "stdin") == ["a", "b", "c"]
    assert decode_lines(b"a\rb\rc\n", "stdin") == ["a\rb\rc"]


def test_a_file_is_unpacked_by_its_content_and_not_by_its_name(tmp_path):
    (tmp_path / "plain.gz").write_bytes(CLEAN.encode())
    (tmp_path / "packed.xz").write_bytes(gzip.compress(CLEAN.encode()))
    assert [list(read_lines(path)) for path in tmp_path.iterdir()] == [LINES] * 2


@pytest.mark.parametrize("shift", range(4))
@pytest.mark.parametrize("saved", ["utf-8", "utf-16", "utf-16-le"])
def test_unicode_is_known_wherever_its_sample_ends(tmp_path, saved, shift):
    lines = ["a" * shift, *["😀😀😀"] * 12_000]
    (tmp_path / "file").write_bytes("\n".join(lines).encode(saved))
    assert list(read_lines(tmp_path / "file", "latin-1")) == lines


def test_another_encoding_is_never_guessed_and_never_garbles_unicode(workdir):
    Path("old").write_bytes(b"plain\n" * 200_000 + "Größe\n".encode("cp1252"))
    Path("new").write_bytes("Größe\n".encode())
    with pytest.raises(UserError, match=r"old:200001: not valid UTF-8.*data\.encoding"):
        list(read_lines(Path("old")))
    assert [list(read_lines(Path(name), "cp1252"))[-1] for name in ("old", "new")] == ["Größe"] * 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(b"a\n" + b"x" * (MAX_LINE + 1) + b"\n", "file:2: the line is over", id="long"),
        pytest.param(gzip.compress(b"a line\n" * 99)[:-12], "file is damaged or cut", id="gz"),
        pytest.param(bz2.compress(b"a line\n" * 99)[:-12], "file is damaged or cut", id="bz2"),
        pytest.param(lzma.compress(b"a line\n" * 99)[:-30], "file is damaged or cut", id="xz"),
        pytest.param(b"PK\x03\x04...", "file is an archive or a workbook", id="xlsx"),
        pytest.param(bytes(999), "file:1: not UTF-8 text", id="zeros"),
    ],
)
def test_what_is_no_text_is_refused(workdir, content, message):
    Path("file").write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(read_lines(Path("file")))
