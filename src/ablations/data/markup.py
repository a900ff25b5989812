"""Pairs from the formats of translators and of shared tasks: TMX, XLIFF, WMT's XML and gettext."""

import encodings
import logging
import re
import tempfile
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from xml.etree.ElementTree import Element, ParseError

from ablations.config.schema import DataConfig
from ablations.config.text import File, read_lines, read_text
from ablations.data import columns
from ablations.data.languages import code_of, words_of
from ablations.errors import UserError

Unit = dict[str, list[str]]
"""A unit has one sentence's texts, by their language or else as `source` and `target`."""
Messages = dict[tuple[str | None, str], str]

_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
# These hold the original document's formatting, and not text.
_CODES = {"bpt", "ept", "it", "ph", "ut"}
_UNTRANSLATED = {"new", "needs-translation", "initial"}
_UNITS = {"tmx": {"tu"}, "xliff": {"trans-unit", "unit"}, "dataset": {"doc"}}

log = logging.getLogger(__name__)


def read_xml(path: File, data: DataConfig) -> Iterator[list[str]]:
    return _sides(path, _xml_units(path, data.encoding), data)


def read_gettext(paths: list[File], data: DataConfig) -> Iterator[list[str]]:
    """Read a catalogue's translations, or pair those of catalogues of the same messages."""
    catalogues = [_catalogue(path, data.encoding) for path in paths]
    if len(catalogues) == 1:
        ((language, first),) = catalogues
        names = ["source", "target"][:: -1 if code_of(language) == code_of(data.source) else 1]
        units = ({names[0]: [key[1]], names[1]: [text]} for key, text in first.items())
        return _sides(paths[0], units, data)
    first, *others = (_with_originals(*catalogue) for catalogue in catalogues)
    if any(len(first.keys() & other.keys()) <= len(first) / 2 for other in others):
        raise UserError(
            f"{paths[0]} and {paths[1]} are gettext catalogues of different messages; to read "
            f"each one's own translations, write [[{paths[0].name}], [{paths[1].name}]]"
        )
    units = (
        {"source": [text], "target": [other.get(key, "") for other in others]}
        for key, text in first.items()
    )
    return _sides(paths[0], units, data)


def _with_originals(language: str, texts: Messages) -> Messages:
    """A catalogue in the messages' own language, which is English as a rule, may leave them out."""
    translated = sum(text not in ("", message) for (_, message), text in texts.items())
    if translated and code_of(language) != "en":
        return texts
    return {key: text or key[1] for key, text in texts.items()}


def segments(lines: Iterable[str]) -> list[str]:
    """Read one side of a test set as sacreBLEU does. It is not valid XML, and entities stay."""
    parts = re.split(r"(?i)<seg\b[^<>]*>", "\n".join(lines))[1:]
    return [" ".join(re.split(r"(?i)</seg>", part)[0].split()) for part in parts]


def _sides(path: File, units: Iterable[Unit], data: DataConfig) -> Iterator[list[str]]:
    """Yield each unit's source and translations. One that lacks either is no pair."""
    choose = cache(
        lambda names: columns.numbers(data) or columns.by_name(_one_region(names, data), data)
    )
    seen: set[tuple[str, ...]] = set()
    total = kept = 0
    for unit in units:
        seen.add(names := tuple(unit))
        total, found = total + 1, choose(names)
        if found and max(found) < len(names):
            source, *targets = (unit[names[n]] for n in found)
            texts = [text for target in targets for text in target if text.strip()]
            if texts and "".join(source[:1]).strip():
                kept += 1
                yield [source[0], *texts]
    if total and not kept:
        raise UserError(
            f"{path} has no translations between {data.source} and {data.target}, among "
            f'{columns.shown(sorted(set().union(*seen)))}; check "data.source" and "data.target", '
            'or set "data.columns" to two of those'
        )
    if kept < total:
        log.warning("%s: %d of %d entries lack a side, and are left out", path, total - kept, total)


def _one_region(tags: tuple[str, ...], data: DataConfig) -> list[str]:
    """Keep one tag of each language: the stated one, or else the first if no region was stated."""
    kept = list(tags)
    if data.columns or code_of(data.source) == code_of(data.target):
        return kept
    for stated in (data.source, data.target):
        words = words_of(stated)
        own = [tag for tag in tags if code_of(tag) == code_of(stated)]
        fitting = [tag for tag in own if words_of(tag)[1:] == words[1:]]
        fitting += [tag for tag in own if not (words[1:] and words_of(tag)[1:])]
        kept = ["" if tag in own and tag not in fitting[:1] else tag for tag in kept]
    return kept


def _declared(path: File) -> str | None:
    """Return the encoding that a file names, unless it is Unicode, which saving often falsifies."""
    start = next(read_text(path, errors="replace"))
    found = re.search(
        r"""(?i)(?:<\?xml[^>]*encoding=["']|"Content-Type:.*charset=)([\w-]+)""", start
    )
    codec = found and encodings.search_function(found[1].lower())
    return codec.name if codec and not codec.name.startswith(("utf", "ascii")) else None


def _xml_units(path: File, encoding: str | None) -> Iterator[Unit]:
    from defusedxml import DefusedXmlException, ElementTree

    blocks = filter(None, read_text(path, _declared(path) or encoding))
    first = [next(blocks, "").lstrip()]
    stream = SimpleNamespace(read=lambda _: first.pop() if first else next(blocks, ""))
    above: list[Element] = []
    try:
        for event, element in ElementTree.iterparse(stream, ("start", "end")):
            if event == "start":
                element.tag = element.tag.rpartition("}")[2].lower()
                above.append(element)
                if above[0].tag not in _UNITS:
                    raise UserError(
                        f"{path}: <{element.tag}> begins no TMX, XLIFF or WMT file of pairs; if "
                        "it holds one side, give both, as in [a.en.xml, a.de.xml]"
                    )
            elif above.pop() is element and above and element.tag in _UNITS[above[0].tag]:
                yield from _units_in(element, above)
                above[-1].remove(element)  # so that a file of any size streams
    except DefusedXmlException:
        raise UserError(
            f"{path} declares XML entities, which are not read; write them out"
        ) from None
    except (ParseError, RecursionError) as error:
        raise UserError(f"{path} is not valid XML ({error}); fix it, or export it again") from None


def _units_in(element: Element, above: list[Element]) -> Iterator[Unit]:
    if element.tag == "tu":
        unit: Unit = {}
        for variant in element.findall("tuv"):
            language = variant.get(_LANGUAGE) or variant.get("lang", "")
            unit.setdefault(language.lower(), [_text(variant.find("seg"))])
        yield unit
    elif element.tag == "doc":
        by_id: dict[str | None, Unit] = {}
        # sacreBLEU leaves test suites out too.
        for side in [] if "testsuite" in element.attrib else element:
            for segment in side.iter("seg") if side.tag in ("src", "ref") else ():
                unit = by_id.setdefault(segment.get("id"), {})
                unit.setdefault(side.get("lang", side.tag), []).append(_text(segment))
        yield from by_id.values()
    elif all(each.get("translate") != "no" for each in (*above, element)):
        stated = {key: value for each in above for key, value in each.items()}
        source = stated.get("source-language") or stated.get("srcLang")
        target = stated.get("target-language") or stated.get("trgLang")
        names = (source, target) if source and target and source != target else ("source", "target")
        for part in element.findall("segment") or [element]:
            # Until it is translated, a target may hold a copy of its source.
            states = {each.get("state") for each in (part, *part.findall("target"))}
            targets = [] if states & _UNTRANSLATED else part.findall("target")
            sentences = _marked_segments(part.find("seg-source"))
            for key, sentence in (sentences or {"": part.find("source")}).items():
                found = (_marked_segments(each).get(key) if sentences else each for each in targets)
                yield {names[0]: [_text(sentence)], names[1]: [*map(_text, found)]}


def _marked_segments(element: Element | None) -> dict[str, Element | None]:
    """Return the sentences that a paragraph of XLIFF 1.2 was divided into, by their ids."""
    marks = [] if element is None else element.iter("mrk")
    return {mark.get("mid", ""): mark for mark in marks if mark.get("mtype") == "seg"}


def _text(element: Element | None) -> str:
    if element is None:
        return ""
    if {"lb", "xlf:lb"} & {element.get(name) for name in ("type", "ctype", "subType")}:
        return " "  # it stands for a line break
    if element.tag in _CODES:
        return ""
    return (element.text or "") + "".join(_text(child) + (child.tail or "") for child in element)


def _catalogue(path: File, encoding: str | None) -> tuple[str, Messages]:
    """Return its language, and its translations by context and message. A fuzzy one is blank."""
    import polib

    with tempfile.TemporaryDirectory() as folder:  # polib would split a string at U+2028 too
        copy = Path(folder, "messages.po")
        copy.write_bytes("\n".join(read_lines(path, _declared(path) or encoding)).encode())
        try:
            catalogue = polib.pofile(str(copy), encoding="utf-8")
        except OSError as error:
            line = re.search(r"\(line (\d+)\)|$", str(error))
            raise UserError(
                f"{path}:{(line and line[1]) or 1}: not valid gettext; check it with msgfmt"
            ) from None
    texts = {}
    for entry in (entry for entry in catalogue if not entry.obsolete):
        forms = [entry.msgstr_plural[n] for n in sorted(entry.msgstr_plural)] or [entry.msgstr]
        for message, text in zip((entry.msgid, entry.msgid_plural), forms, strict=False):
            texts[entry.msgctxt, message] = "" if entry.fuzzy else text
    return catalogue.metadata.get("Language", ""), texts
