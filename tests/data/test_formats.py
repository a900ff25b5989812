"""The formats that translators and shared tasks use give the same pairs as plain files."""

import gzip
import json
import tracemalloc
import zipfile
from pathlib import Path
from xml.sax.saxutils import escape

import openpyxl
import pytest
from corpora import own

from ablations import UserError
from ablations.config import text
from ablations.data.pairs import read_files

pytestmark = pytest.mark.usefixtures("workdir")

PAIRS = [
    ("Salt & pepper are on the table.", "Salz & Pfeffer stehen auf dem Tisch."),
    ('She said "good morning" to us.', 'Sie hat uns "guten Morgen" gesagt.'),
    ("The bridge was closed, so we walked.", "Die Brücke war gesperrt, also liefen wir."),
    ("Nobody knows the answer.", "Niemand weiß die Antwort."),
]
ESCAPED = [(escape(a), escape(b)) for a, b in PAIRS]
SOURCES, TARGETS = zip(*PAIRS, strict=True)
XML = '<?xml version="1.0" encoding="UTF-8"?>\n'


def read(*names, **settings):
    data = own(train=list(names), **settings)
    return list(read_files(data.train, data, check=True))


def tmx(units):
    body = "".join(f"<tu>\n{unit}</tu>\n" for unit in units)
    return f'{XML}<!DOCTYPE tmx SYSTEM "tmx14.dtd">\n<tmx><header/><body>\n{body}</body></tmx>\n'


def tuv(language, segment):
    return f'<tuv xml:lang="{language}"><note>A remark</note><seg>{segment}</seg></tuv>\n'


def xliff_1(units):
    start = '<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2">'
    file = '<file source-language="en-US" target-language="de-DE">'
    return f"{XML}{start}{file}<body><group>\n{''.join(units)}</group></body></file></xliff>"


def trans_unit(source, target, own="", state=""):
    return (
        f"<trans-unit {own}><source>{source}</source><target {state}>{target}</target>"
        "<alt-trans><target>Ein Vorschlag</target></alt-trans></trans-unit>\n"
    )


def wmt_side(tag, language, lines):
    segments = "".join(f'<seg id="{n}">{escape(x)}</seg>\n' for n, x in enumerate(lines, 1))
    return f'<{tag} lang="{language}"><p>\n{segments}</p></{tag}>\n'


def gettext(pairs, language="de", charset="UTF-8"):
    header = f'"Language: {language}\\n"\n"Content-Type: text/plain; charset={charset}\\n"'
    quoted = ([json.dumps(x, ensure_ascii=False) for x in pair] for pair in pairs)
    entries = "".join(f'#: a.c:1\nmsgid ""\n{a}\nmsgstr {b}\n\n' for a, b in quoted)
    return f'# A title\nmsgid ""\nmsgstr ""\n{header}\n\n{entries}'


WMT_SOURCES = wmt_side("src", "en", SOURCES)
FILES = {
    "a.tmx": tmx(tuv("DE-de", b) + tuv("fr", "Non.") + tuv("EN", a) for a, b in ESCAPED),
    "one.xlf": xliff_1(trans_unit(a, b) for a, b in ESCAPED),
    "two.xlf": f'{XML}<xliff xmlns="urn:x" srcLang="de" trgLang="en"><file><unit>\n'
    + "".join(f"<segment><source>{b}</source><target>{a}</target></segment>\n" for a, b in ESCAPED)
    + "</unit></file></xliff>",
    "wmt.xml": f"{XML}<dataset><collection><doc>{WMT_SOURCES}{wmt_side('ref', 'de', TARGETS)}"
    f"{wmt_side('hyp', 'de', SOURCES)}</doc></collection></dataset>",
    "de.po": gettext(PAIRS),
    "en.po": gettext([pair[::-1] for pair in PAIRS], "en_GB"),
}
SAVED = {
    "plain": str.encode,
    "windows": lambda content: content.replace("\n", "\r\n").encode("utf-16"),
    "macintosh": lambda content: content.replace("\n", "\r").encode("utf-8-sig"),
    "empty lines": lambda content: ("\n" + content.replace("\n", "\n\n")).encode(),
    "declared": lambda content: content.replace("UTF-8", "ISO-8859-1").encode("latin-1"),
    "packed": lambda content: gzip.compress(content.encode()),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("saved", SAVED)
def test_a_file_gives_its_pairs_however_it_is_saved_and_named(name, saved, caplog):
    for each in (name, name.upper(), "export"):
        Path(each).write_bytes(SAVED[saved](FILES[name]))
        assert read(each) == PAIRS
    assert not caplog.text


def test_formatting_codes_are_no_text():
    marked = "<bpt>&lt;b></bpt>Nobody<ept>&lt;/b></ept> <hi>knows</hi> the\n  answer.<ph>{1}</ph>"
    Path("a.tmx").write_text(tmx([tuv("en", marked) + tuv("de", TARGETS[3])]), "utf-8")
    assert read("a.tmx") == PAIRS[3:]


@pytest.mark.parametrize(
    ("content", "lacking"),
    [
        (tmx([tuv("en", "Alone"), *(tuv("en", a) + tuv("de", b) for a, b in ESCAPED)]), "1 of 5"),
        (
            xliff_1(
                [
                    trans_unit("Acme", "Acme", own='translate="no"'),
                    trans_unit("Later", "Later", state='state="needs-translation"'),
                    *(trans_unit(a, b) for a, b in ESCAPED),
                ]
            ),
            "1 of 5",
        ),
        (
            gettext([("Later", ""), *PAIRS])
            + '#, fuzzy\nmsgid "Open"\nmsgstr "Ofen"\n\n#~ msgid "Old"\n#~ msgstr "Alt"\n',
            "2 of 6",
        ),
    ],
    ids=["tmx", "xliff", "gettext"],
)
def test_what_is_not_translated_is_counted_and_left_out(content, lacking, caplog):
    Path("a").write_text(content, "utf-8")
    assert read("a") == PAIRS
    assert f"{lacking} entries lack a side" in caplog.text


def test_catalogues_of_the_same_messages_are_paired_by_them():
    keyed = [[(f"key.{n}", line) for n, line in enumerate(side)] for side in (SOURCES, TARGETS)]
    Path("en.po").write_text(gettext(keyed[0], "en"), "utf-8")
    Path("de.po").write_text(gettext(keyed[1][::-1]), "utf-8")
    assert read("en.po", "de.po") == PAIRS
    Path("other.po").write_text(gettext(PAIRS), "utf-8")
    with pytest.raises(UserError, match="gettext catalogues of different messages"):
        read("other.po", "de.po")


def test_a_plural_is_a_pair_of_its_own():
    forms = 'msgid "A day"\nmsgid_plural "%d days"\nmsgstr[0] "Ein Tag"\nmsgstr[1] "%d Tage"\n'
    Path("a.po").write_text(forms)
    assert read("a.po") == [("A day", "Ein Tag"), ("%d days", "%d Tage")]


def test_wmt_gives_every_reference_and_no_test_suite():
    second = [line.replace(".", "!") for line in TARGETS]
    sides = WMT_SOURCES + wmt_side("ref", "de", TARGETS) + wmt_side("ref", "de", second)
    suite = f'<doc testsuite="idioms">{sides}</doc>'
    Path("a.xml").write_text(f"<dataset>{suite}<doc>{sides}</doc></dataset>", "utf-8")
    assert read("a.xml") == [(a, f"{b}\n{c}") for (a, b), c in zip(PAIRS, second, strict=True)]
    assert read("a.xml", source="de", target="en") == [pair[::-1] for pair in PAIRS]


@pytest.mark.parametrize("start", ['<doc docid="7">\n<url>u</url>\n', "<URL>u</URL>\n"])
def test_talks_lose_their_tags(start):
    more = {"en": "", "de": '<translator href="u">A. Person</translator>\n'}
    for language, lines in (("en", SOURCES), ("de", TARGETS)):
        talk = f"{start}<title>Food</title>\n" + "".join(f" {x}\n" for x in lines) + more[language]
        Path(f"train.{language}").write_text(f"{talk}</doc>\n" * 2, "utf-8")
    assert read("train.en", "train.de") == PAIRS * 2


@pytest.mark.parametrize(
    "record",
    [
        lambda n, language, line: line,
        lambda n, language, line: {"id": n, language: line},
        lambda n, language, line: {"id": n, "Text": line, "topic": f"Topic number {n}."},
    ],
)
def test_json_lines_may_have_a_file_for_each_language(record):
    for language, lines in (("en", SOURCES), ("de", TARGETS)):
        records = (json.dumps(record(n, language, line)) for n, line in enumerate(lines))
        Path(f"{language}.jsonl").write_text("\n\n".join(records))
    assert read("en.jsonl", "de.jsonl") == PAIRS


def test_two_json_files_of_pairs_stay_two_parts():
    Path("a.jsonl").write_text("\n".join(json.dumps({"text": a, "target": b}) for a, b in PAIRS))
    assert read("a.jsonl", "a.jsonl") == PAIRS * 2


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("a.xlsx")
    return "a.xlsx"


def test_a_workbook_gives_the_pairs_of_its_sheets(caplog):
    rows = [(n, b, a) for n, (a, b) in enumerate(PAIRS)]
    titled = [("Our sentences",), (), ("No.", "GERMAN", "English"), rows[0], (), *rows[1:]]
    assert read(workbook(notes=[("Read me",)], pairs=[(None, *x) for x in PAIRS])) == PAIRS
    assert not caplog.text
    assert read(workbook(notes=[("By", "us")], a=titled, b=[("en", "de"), *PAIRS])) == PAIRS * 2
    assert 'the sheet "notes" has no header' in caplog.text


def archive(members):
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return "a.zip"


def test_a_zip_gives_its_two_languages_or_its_one_file_of_pairs():
    opus = {"README": "Hello", "B.de-en.de": "\n".join(TARGETS), "B.de-en.xml": "<cesAlign/>"}
    opus |= {"B.de-en.en": "\n".join(SOURCES), "__MACOSX/._B.de-en.en": "\0"}
    assert read(archive(opus)) == PAIRS
    assert read(archive({"README": "Hello", "in/a.tmx": FILES["a.tmx"]})) == PAIRS
    with pytest.raises(UserError, match=r"a\.zip has no single file for each of en and fr"):
        read(archive(opus), target="fr")
    with pytest.raises(UserError, match=r"a\.zip/B\.de-en\.en has 1 lines but"):
        read(archive(opus | {"B.de-en.en": "One line"}))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tmx", FILES["a.tmx"][:-20], r"is not valid XML .*line \d+"),
        (
            "a.tmx",
            tmx([tuv("en", "Yes") + tuv("fr", "Oui")]),
            "between en and de, among 'en', 'fr'",
        ),
        ("a.tmx", '<!DOCTYPE tmx [<!ENTITY a "b">]><tmx>&a;</tmx>', "declares XML entities"),
        ("a.xml", f"{XML}<mteval><seg>One</seg></mteval>", "if it holds one side, give both"),
        ("a.po", 'msgid "a"\nmsgstr "b"\nnonsense\n', ":3: not valid gettext"),
        ("a.xlsx", "PK\x03\x04 and no more", "is damaged or cut off"),
    ],
    ids=["cut off", "languages", "entities", "one side", "gettext", "workbook"],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(name, content, message):
    Path(name).write_text(content, "utf-8")
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(name)


def test_two_files_that_each_hold_both_sides_are_not_aligned():
    Path("a.xml").write_text(FILES["wmt.xml"], "utf-8")
    with pytest.raises(UserError, match=r"\[\[a\.xml\], \[other\]\]"):
        read("a.xml", "a.xml")
    assert read(["a.xml"], ["a.xml"]) == PAIRS * 2


@pytest.mark.parametrize("name", ["a.tmx", "a.json"])
def test_a_file_of_one_long_line_streams(name, monkeypatch):
    line, count = "word " * 400, 1500
    memory = tmx([tuv("en", line) + tuv("de", line)] * count).replace("\n", "")
    Path(name).write_text(memory if name == "a.tmx" else json.dumps([[line, line]] * count))
    monkeypatch.setattr(text, "_BLOCK", 2**14)
    monkeypatch.setattr("ablations.data.pairs._CHUNK", 16)
    data = own(train=name)
    next(read_files(data.train, data))  # so that imports do not count
    tracemalloc.start()
    read_count = sum(1 for _ in read_files(data.train, data))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert read_count == count
    assert peak < Path(name).stat().st_size / 2


def test_a_paragraph_is_paired_by_its_sentences_and_a_line_break_is_a_space():
    def marked(texts):
        return " ".join(f'<mrk mtype="seg" mid="{n}">{text}</mrk>' for n, text in enumerate(texts))

    sources, targets = zip(*ESCAPED, strict=True)
    broken = [text.replace(" ", '<x ctype="lb"/>', 1) for text in targets[:3]]
    paragraph = f"<source>{' '.join(sources)}</source><seg-source>{marked(sources)}</seg-source>"
    unit = f"<trans-unit>{paragraph}<target>{marked(broken)}</target></trans-unit>"
    Path("a.xlf").write_text(xliff_1([unit]), "utf-8")
    assert read("a.xlf") == PAIRS[:3]


def test_a_memory_gives_the_stated_region_or_else_its_first():
    (a, b), (c, d), *_ = ESCAPED
    units = [tuv("en", a) + tuv("de-DE", b) + tuv("de-AT", d), tuv("en", c) + tuv("de-DE", d)]
    Path("a.tmx").write_text(tmx(units), "utf-8")
    assert read("a.tmx") == PAIRS[:2]
    assert read("a.tmx", target="de-AT") == [(SOURCES[0], TARGETS[1])]


def test_an_untranslated_message_is_no_sentence_of_its_catalogues_language():
    for name, texts in (("en", [""] * 4), ("de", ["", *TARGETS[1:]])):
        messages = zip(map(json.dumps, SOURCES), texts, strict=True)
        entries = (
            f"msgid {a}\nmsgstr {json.dumps(b, ensure_ascii=False)}\n\n" for a, b in messages
        )
        Path(f"{name}.po").write_text("".join(entries), "utf-8")
    assert read("de.po", "en.po", source="de", target="en") == [pair[::-1] for pair in PAIRS[1:]]


def test_json_of_one_language_may_be_one_line_and_must_be_in_order():
    for name, texts in (("en", SOURCES), ("de", TARGETS)):
        Path(f"{name}.json").write_text(json.dumps(texts))
        records = [json.dumps({"id": n, "text": text}) for n, text in enumerate(texts)]
        Path(f"{name}.jsonl").write_text("\n".join(records[:: 1 if name == "en" else -1]))
    assert read("en.json", "de.json") == PAIRS
    with pytest.raises(UserError, match="same ids in different orders"):
        read("en.jsonl", "de.jsonl")


@pytest.mark.parametrize(
    "header",
    [("German (Germany)", "English (United States)"), ("Target language", "Source language")],
)
def test_a_workbooks_errors_and_hidden_sheets_are_no_text(header):
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet()):
        for row in (header, ("#N/A", SOURCES[0]), *(pair[::-1] for pair in PAIRS)):
            sheet.append(row)
    sheet.sheet_state = "hidden"
    book.save("a.xlsx")
    assert read("a.xlsx") == [(SOURCES[0], ""), *PAIRS]


def test_references_that_would_not_be_scored_as_such_are_named(caplog):
    rows = ["source\treference\treference2", *(f"{a}\t{b}\t{b}" for a, b in PAIRS)]
    Path("a.tsv").write_text("\n".join(rows), "utf-8")
    assert read("a.tsv") == PAIRS
    assert '"reference2" is left out' in caplog.text
    Path("a.en").write_text("\n".join(SOURCES), "utf-8")
    Path("a.de").write_text("\n".join([*TARGETS[:2], *(f"{b}\t{b}" for b in TARGETS[2:])]), "utf-8")
    with pytest.raises(UserError, match="2 of 4 sampled targets hold a tab"):
        read("a.en", "a.de")
