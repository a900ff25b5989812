import csv
import gzip
import io
import json
import re
import sys
from pathlib import Path

import pytest
from corpora import write_aligned
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ablations import UserError
from ablations.config.schema import DataConfig
from ablations.data.pairs import read_files

pytestmark = pytest.mark.usefixtures("workdir")

PAIRS = [
    ("Go on, then.", "Na los; geh."),
    ('"Stop, he said.', '"Halt, sagte er.'),
    ("NA", "null"),
    ('"All of it quoted."', '"Alles zitiert."'),
    ("", "Nur eine Seite"),
    ('It is 5" long', "a\rb\x85c\u2028d"),
    ("007", "1.50"),
    ("The end", "Das Ende"),
]
BACKWARDS = [pair[::-1] for pair in PAIRS]
PLAIN = [(f"Line {n} here.", f"Zeile {n} hier.") for n in range(6)]


def read(content, name="pairs.txt", **settings):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_files([[name]], DataConfig(**settings)))


def written(rows, delimiter=",", **options):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, **options).writerows(rows)
    return file.getvalue()


def raw(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


FORMS = {
    "tsv with quotes as text": raw(PAIRS),
    "tsv from a csv writer": written(PAIRS, "\t"),
    "tsv, all quoted": written([("en", "de"), *PAIRS], "\t", quoting=csv.QUOTE_ALL),
    "tsv with numbers for a header": raw([("1", "2"), *PAIRS]),
    "tsv with a title": "My corpus\n\n" + raw(PAIRS),
    "tsv with a padded title": "My corpus\t\n\t\n" + raw(PAIRS),
    "tsv with credits": raw((*pair, f"CC-BY 2.0 #{n} (x)") for n, pair in enumerate(PAIRS)),
    "tsv with ids": raw((f"s{n}", a, str(n), b) for n, (a, b) in enumerate(PAIRS)),
    "tsv with languages": raw(("eng", a, "deu", b) for a, b in PAIRS),
    "blank end": raw(PAIRS) + "\n \n\t\n",
    "csv": written(PAIRS),
    "semicolons": written([("English", "German"), *PAIRS], ";"),
    "excel's hint": "sep=;\r\n" + written(PAIRS, ";"),
    "titles": written([("Report", ""), ("Made", "today"), (), ("EN", " DE "), *PAIRS]),
    "other order": written([("de_text", "note", "en-US"), *((b, "a b", a) for a, b in PAIRS)]),
    "roles": written([("", "tgt", "src"), *((n, b, a) for n, (a, b) in enumerate(PAIRS))]),
    "unknown header": written([("question", "answer"), *PAIRS]),
    "joined by cat": written([("en", "de"), *PAIRS[:3], ("en", "de"), *PAIRS[3:]]),
    "kaggle's header": written([("German words/sentences", "English words"), *BACKWARDS]),
    "pandas' header": written([("", 0, 1), *((n, *pair) for n, pair in enumerate(PAIRS))]),
    "r's header": written([("V1", "V2"), *PAIRS]),
    "r's row names": written([("de", "en"), *((n, *x) for n, x in enumerate(BACKWARDS))], "\t"),
    "one role": written([("translation", "text"), *BACKWARDS]),
    "one short role": written([("text", "src"), *BACKWARDS]),
    "labels first": raw((["web", "TED talks"][n % 2], *pair) for n, pair in enumerate(PAIRS)),
    "addresses first": raw((f"a.com/{'x' * n}", f"{n}fe", *pair) for n, pair in enumerate(PAIRS)),
    "json with sorted keys": json_lines({"completion": b, "prompt": a} for a, b in PAIRS),
    "json lists": json_lines([n, *pair] for n, pair in enumerate(PAIRS)),
    "json": json_lines({"de": b, "id": 1, "en": a or None} for a, b in PAIRS),
    "json array": json.dumps([{"de": b, "en": a} for a, b in PAIRS], indent=1),
    "json array of lists": json.dumps([[n, *pair] for n, pair in enumerate(PAIRS)]),
    "nested json": json_lines({"translation": {"de": b, "en": a, "fr": "x"}} for a, b in PAIRS),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("save", [str.encode, lambda text: gzip.compress(text.encode("utf-16"))])
def test_every_form_gives_the_same_pairs(form, save):
    assert read(save(FORMS[form])) == PAIRS


@pytest.mark.parametrize("nested", [False, True])
def test_parquet_gives_them_too(nested):
    pyarrow = pytest.importorskip("pyarrow")
    records = [{"de": b, "en": a or None} for a, b in PAIRS]
    records = [{"id": "x", "translation": r} for r in records] if nested else records
    file = io.BytesIO()
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.Table.from_pylist(records), file)
    assert read(file.getvalue(), "p.parquet") == read(gzip.compress(file.getvalue())) == PAIRS
    with pytest.raises(UserError, match=r"p\.parquet is not valid Parquet"):
        read(file.getvalue()[:-20], "p.parquet")


def test_parquet_without_its_package_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match="pip install pyarrow"):
        read(b"PAR1", "p.parquet")


SIDE = st.text('xy "\t,;\r\n\x85\\', max_size=8).map(lambda text: f"x{text}y") | st.just('"x"')


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(SIDE, SIDE), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_is_read_back(pairs, delimiter, quoting):
    content = written([("en", "de"), *pairs], delimiter, quoting=quoting)
    # Lines that each hold a tab are rows, unless the config says that quotes count.
    quoted = any({"\t", "\n"} <= set(a + b) for a, b in pairs) or None
    expected = [tuple(re.sub(r"\s*\n\s*", " ", side) for side in pair) for pair in pairs]
    assert read(content, quoted=quoted) == expected


@pytest.mark.parametrize(
    "pairs",
    [
        [('"Opens here', "Auf"), ('and closes"', "zu")],
        [('"Opens here', 'und schließt"')],
        [('"Hello."', '"Hallo."'), *PLAIN],
        [*PLAIN * 50, ('"a ""b"""', "c"), ('say "b"', "c")],
        [("English", "Englisch"), *PLAIN],
        [("To", "Zu"), *PLAIN],
        [("No", "Nein"), *PLAIN, ("source", "target")],
        [("", "Nur eine Seite"), *PLAIN],
        [("A headline", "Ein Titel"), ("", ""), *PLAIN, ("", ""), *PLAIN],
    ],
)
def test_text_is_not_taken_for_quoting_or_a_header(pairs):
    assert read(raw(pairs)) == pairs


def test_a_row_number_is_not_taken_for_indonesian():
    records = ({"id": n, "translation": {"en": a, "id": b}} for n, (a, b) in enumerate(PLAIN))
    assert read(json_lines(records), target="id") == PLAIN
    with pytest.raises(UserError, match='no text in the column "id"'):
        read(raw([("id", "en", "b"), *((str(n), *p) for n, p in enumerate(PLAIN))]), target="id")


@pytest.mark.parametrize(
    ("content", "message", "setting"),
    [
        (
            raw([("input", "Mine", "output", "ref"), *((a, b, b, "?") for a, b in PLAIN)]),
            ":1: there is no telling",
            {"columns": ("input", "mine")},
        ),
        (
            raw((a, f"Ligne {a}", b) for a, b in PLAIN),
            ":1: there is no telling",
            {"columns": (1, 3)},
        ),
        (
            raw([("text", "translation", "source"), *((*pair, "The web") for pair in PLAIN)]),
            ':1: there is no text in the column "source"',
            {"columns": ("text", "translation")},
        ),
        (
            json_lines({"ours": b, "theirs": a} for a, b in PLAIN),
            ":1: there is no telling which field",
            {"columns": ("theirs", "ours")},
        ),
        (raw([PLAIN[0], ("en", "de"), *PLAIN]), ":2: this row is like a header", {"header": True}),
        (raw([*PLAIN[:5], (*PLAIN[5], "more")]), ":6: 3 columns where", {"columns": (1, 2)}),
        ("".join(f"{a};{b};,\n" for a, b in PLAIN), ':1: either "," or ";"', {"delimiter": ";"}),
        ("".join(f"{a}~{b}\n" for a, b in PLAIN), ":1: expected a pair", {"delimiter": "~"}),
        (
            "".join(f'{a},{b},"\n' for a, b in [("en", "de"), *PLAIN[:5]])
            + ",".join(PLAIN[5])
            + ',"',
            r":\d: a quoted cell does not end",
            {"quoted": False, "delimiter": ","},
        ),
        (
            raw([("é", "en", "de"), *(("", *p) for p in PLAIN)]).encode("cp1252"),
            ":1: not valid",
            {"encoding": "cp1252"},
        ),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_setting_that_settles_it(content, message, setting):
    with pytest.raises(UserError, match=rf"pairs\.txt{message}.*data\.{next(iter(setting))}"):
        read(content)
    assert read(content, **setting) == PLAIN


@pytest.mark.parametrize(
    "top",
    [[("My corpus", "")], [("Title", ""), ("Made", "today")], [("Corpus", "v2"), ("", "")]],
)
def test_what_may_be_a_title_is_a_pair_only_if_the_config_says_so(top):
    with pytest.raises(UserError, match=r":1: this row is either a title.*data\.header"):
        read(written([*top, *PLAIN]))
    assert read(written([*top, *PLAIN]), header=False) == [*top, *PLAIN]


def test_a_header_can_be_declared_or_denied(caplog):
    unknown = [("links", "rechts"), *PLAIN]
    assert read(raw(unknown), header=True) == read(raw(PLAIN)) == PLAIN
    assert read(raw([("1", "2"), *PLAIN]), header=False) == [("1", "2"), *PLAIN]
    assert not caplog.text
    assert read(raw(unknown)) == unknown
    assert "pairs.txt:1: reading 'links', 'rechts' as a pair" in caplog.text
    assert read(raw(PLAIN), header=True) == PLAIN[1:]
    assert "skips this row, which has sentences" in caplog.text
    read(raw([("de", "en"), *PLAIN]), header=False)
    assert "makes a pair of 'de', 'en'" in caplog.text


def test_a_row_that_tags_its_languages_is_no_header():
    rows = [(a, "<en> " + a * bool(n), b, "<de> " + b * bool(n)) for n, (a, b) in enumerate(PLAIN)]
    assert read(raw([("src", "src_prompt", "trg", "trg_prompt"), *rows])) == PLAIN
    assert read(raw(rows), columns=(1, 3)) == PLAIN
    with pytest.raises(UserError, match=r"data\.columns"):
        read(raw([("a", "a before", "b", "b before"), *rows]))


@pytest.mark.parametrize(
    ("header", "target"),
    [(("Basque", "Anglais"), "eu"), (("fr-CA", "en_AU"), "fr"), (("isl_Latn", "eng_Latn"), "is")],
)
def test_a_column_may_have_any_name_or_code_of_its_language(header, target):
    assert read(raw([header, *BACKWARDS]), target=target) == PAIRS


def test_a_machines_translation_is_not_taken_for_maltas():
    assert read(raw([("de-mt", "src", "tgt", "en-mt"), *((a, a, b, b) for a, b in PLAIN)])) == PLAIN


def test_ids_are_not_taken_for_a_side():
    numbered = [(f"{n}", a) for n, (a, _) in enumerate(PLAIN)]
    with pytest.raises(UserError, match="no text in column 1"):
        read(raw(numbered))
    assert read(raw(numbered), columns=(1, 2)) == numbered


def test_naming_the_columns_does_not_let_a_row_slip():
    with pytest.raises(UserError, match=":2: 3 columns where"):
        read("en,de\nWell, yes.,Ja.\n", columns=("en", "de"))


def test_a_test_set_in_sgml_gives_its_segments():
    for name, lines in zip(("src.xml", "ref.sgm"), zip(*PLAIN, strict=True), strict=True):
        segments = "".join(f'<seg id="1"> {line} </seg>\n' for line in lines)
        start = '<?xml version="1.0"?>\n' * name.endswith("xml")
        Path(name).write_text(f"{start}<doc docid=a&b>\n<p>\n{segments}</p>\n</doc>\n")
    assert list(read_files([["src.xml", "ref.sgm"]], DataConfig())) == PLAIN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", " holds no pairs"),
        ("en,de\n", " holds no pairs"),
        (raw(PLAIN) + "no tab\n", ":7: 1 column"),
        ('{"en": "a", "de": "b"}\n\n{"en": "a"', ":3: expected one JSON object a line"),
        ('{"en": "a", "de": "b"}\n{"en": "a"}', ':2: "de" is missing'),
        ('[{"en": "a", "de": "b"}, {"en"', ": not valid JSON after"),
        ('{"en": ["a"], "de": "b"}', ':1: "en" is not text'),
        ('{"en": "a", "de": "\\ud83d"}', ':1: "de" is not text'),
        pytest.param('{"en": "a", "de": "b"}\n' + "[" * 99_999, ":2: expected one", id="deep"),
    ],
)
def test_a_broken_file_is_refused_with_its_line(content, message):
    with pytest.raises(UserError, match=re.escape(f"pairs.txt{message}")):
        read(content)


def test_aligned_files_may_differ_in_how_they_end():
    pairs = [*PAIRS[:3], ("", ""), *PAIRS[3:]]
    files = write_aligned("a", pairs)
    Path("a.en").write_bytes(Path("a.en").read_bytes().replace(b"\n", b"\r\n") + b"\r\n\r\n")
    Path("a.de").write_bytes(Path("a.de").read_bytes()[:-1].decode().encode("utf-16"))
    assert list(read_files([files, files], DataConfig())) == pairs * 2


def test_sides_of_unequal_length_get_both_counts(caplog):
    files = write_aligned("a", PLAIN)
    Path("a.de").write_text("eins\nzwei\n\n")
    with pytest.raises(UserError, match=r"a\.en has 6 lines but a\.de has 2"):
        list(read_files([files], DataConfig()))
    files = write_aligned("a", [*PLAIN, ("last", "")])
    assert list(read_files([files], DataConfig()))[-1] == ("last", "")
    assert "a.de ends in a blank line" in caplog.text


@pytest.mark.parametrize("first", ["[1]", '["Yes", "no"]', "<URL> is down", "<title> was set"])
def test_aligned_text_is_text_whatever_its_first_line(first):
    pairs = [(first, first), *PLAIN]
    assert list(read_files([write_aligned("a", pairs)], DataConfig())) == pairs


def test_two_files_of_pairs_are_not_taken_as_aligned():
    Path("x").write_text(raw(PLAIN))
    with pytest.raises(UserError, match=re.escape("[[x], [x]]")):
        list(read_files([["x", "x"]], DataConfig()))
