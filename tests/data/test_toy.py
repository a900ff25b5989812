"""The German here is spelt out afresh, so that a slip in the generator's tables shows."""

import os
import re
import subprocess
import sys
from collections import Counter
from statistics import mean

import pytest

from ablations.data.toy.grammar import generate


@pytest.fixture(scope="module")
def corpus():
    return generate()


@pytest.fixture(scope="module")
def pairs(corpus):
    return [pair for split in corpus.values() for pair in split]


@pytest.fixture(scope="module")
def german(pairs):
    """Return one sentence a line, without the capital that only marks its start."""
    return "\n".join(target[0].lower() + target[1:] for _, target in pairs)


def matches(pattern, text):
    return set(re.findall(pattern, text, re.MULTILINE))


def translations(pairs, pattern):
    found = [target for source, target in pairs if re.fullmatch(pattern, source)]
    assert found
    return found


def test_another_process_generates_the_same_corpus(corpus):
    code = "from ablations.data.toy.grammar import generate; print(ascii(generate()))"
    env = os.environ | {"PYTHONHASHSEED": "1"}
    output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    same = output.strip() == ascii(corpus)  # apart from the assert, or pytest diffs megabytes
    assert same


def test_splits_have_their_sizes_and_share_no_source(corpus, pairs):
    sizes = {name: len(split) for name, split in corpus.items()}
    assert sizes == {"train": 20_000, "dev": 400, "test": 400}
    assert len({source for source, _ in pairs}) == 20_800


def test_every_split_has_sentences_of_about_twenty_words(corpus):
    for split in corpus.values():
        lengths = [len(sentence.split()) for pair in split for sentence in pair]
        assert 17 < mean(lengths) < 22
        assert max(lengths) <= 30


def test_sentences_are_cased_and_punctuated(pairs):
    sentence = re.compile(r"[A-ZÄÖÜ]\w*(,? \w+)+\.")
    assert [text for pair in pairs for text in pair if not sentence.fullmatch(text)] == []


def test_nouns_have_a_long_tail(german):
    counts = sorted(Counter(re.findall(r"\b[A-ZÄÖÜ]\w+", german)).values())
    assert counts[-1] > 30 * counts[len(counts) // 2]


def test_prepositions_govern_their_case(german):
    article = r"(d(?:er|ie|as|en|em)|ein(?:e[mnrs]?)?)\b"
    assert matches(rf"\bmit {article}", german) == {"dem", "der", "den", "einem", "einer"}
    assert matches(rf"\bfür {article}", german) == {"den", "die", "das", "einen", "eine", "ein"}


def test_dative_plurals_end_in_n_or_s(german):
    assert matches(r"\bmit den (?:[a-z]\w+ )?[A-ZÄÖÜ]\w*(\w)\b", german) == {"n", "s"}


@pytest.mark.parametrize(
    ("noun", "expected"),
    [
        ("Mann", "der kleine, den kleinen, dem kleinen, ein kleiner, einen kleinen, einem kleinen"),
        ("Frau", "die kleine, der kleinen, eine kleine, einer kleinen"),
        ("Kind", "das kleine, dem kleinen, ein kleines, einem kleinen"),
    ],
)
def test_articles_and_adjectives_agree_with_their_noun(german, noun, expected):
    assert matches(rf"\b(\w+ klein\w*) {noun}\b", german) == set(expected.split(", "))


def test_verbs_agree_with_their_subject(german):
    forms = r"(hat|haben|kann|können|sieht|sehen)\b"
    assert matches(rf"^die Frau {forms}", german) == {"hat", "kann", "sieht"}
    assert matches(rf"^die Frauen {forms}", german) == {"haben", "können", "sehen"}


def test_verbs_govern_the_case_of_their_object(pairs):
    for verb, expected in [("sees", "sieht den Mann"), ("helps", "hilft dem Mann")]:
        for target in translations(pairs, rf"(The|A) \w+ {verb} the man\b.*"):
            assert expected in target


def test_subordinate_clauses_end_in_the_finite_verb(german):
    after_verb = r"\b(?:weil|dass|wenn) [\w ]* (?:hat|haben|kann|muss|sieht|hilft)\b(.)"
    assert matches(after_verb, german) == {",", "."}


def test_relative_pronouns_take_gender_from_the_noun_and_case_from_the_clause(pairs):
    for start, expected in [
        ("The woman, who ", "Die Frau, die "),
        ("The child, who ", "Das Kind, das "),
        (r"The man, whom the \w+ sees,", "Der Mann, den "),
        (r"The men, whom [\w ]+ help(s|ed)?,", "Die Männer, denen "),
    ]:
        assert all(target.startswith(expected) for target in translations(pairs, f"{start}.*"))


def test_the_verb_comes_second_after_a_fronted_adverb_or_clause(pairs):
    for target in translations(pairs, r"Today the man can .*"):
        assert target.startswith("Heute kann der Mann ")
    for target in translations(pairs, r"If [\w ]+, the man can .*"):
        assert ", kann der Mann " in target


def test_participles_and_separable_prefixes_close_the_main_clause(pairs):
    circumstances = r" (on|during|despite) [\w ]+\."
    for target in translations(pairs, rf"The \w+ has seen the \w+{circumstances}"):
        assert re.fullmatch(r"\w+ \w+ hat [\w ]+ gesehen\.", target)
    for target in translations(pairs, rf"The \w+ calls the \w+{circumstances}"):
        assert re.fullmatch(r"\w+ \w+ ruft [\w ]+ an\.", target)


def test_circumstances_come_once_each_and_in_either_order(pairs):
    both = translations(pairs, r".* Monday .*despite .*")
    assert all(target.count("Montag") == target.count("trotz") == 1 for target in both)
    assert 0.45 < mean(target.index("Montag") < target.index("trotz") for target in both) < 0.55
