"""A seeded grammar that builds an English sentence and its German translation together.

English marks who does what by position, German by case, and German moves its verbs far from where
English has them, so a model needs word order. German also puts its circumstances in any order: to
say each once, the decoder must see further back than a small window allows. That order is the one
choice which the English does not show, and so no model reaches 100 BLEU.
"""

import random
import re
from bisect import bisect
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from math import isqrt
from typing import Literal, NamedTuple, TypeVar

from ablations.data.toy import lexicon
from ablations.data.toy.lexicon import Case, Kind, Verb

SEED = 2017
TRAIN_PAIRS = 20_000
HELD_OUT_PAIRS = 400  # in each of dev and test
MAX_WORDS = 30

# Columns: masculine, feminine, neuter, plural.
PLURAL = 3
DEFINITE = {
    "nom": ("der", "die", "das", "die"),
    "acc": ("den", "die", "das", "die"),
    "dat": ("dem", "der", "dem", "den"),
}
INDEFINITE = {
    "nom": ("ein", "eine", "ein", ""),
    "acc": ("einen", "eine", "ein", ""),
    "dat": ("einem", "einer", "einem", ""),
}
RELATIVE = DEFINITE | {"dat": ("dem", "der", "dem", "denen")}
ENDING_AFTER_DEFINITE = {
    "nom": ("e", "e", "e", "en"),
    "acc": ("en", "e", "e", "en"),
    "dat": ("en", "en", "en", "en"),
}
ENDING_AFTER_INDEFINITE = {
    "nom": ("er", "e", "es", "e"),
    "acc": ("en", "e", "es", "e"),
    "dat": ("en", "en", "en", "en"),
}

T = TypeVar("T")
Pair = tuple[str, str]  # English, German
Order = Literal["main", "inverted", "verb-last"]


class NounPhrase(NamedTuple):
    english: str
    german: str
    plural: bool


@cache
def _zipf_bounds(size: int) -> list[int]:
    """Return cumulative weights of rank^-1.5, as integers so that all platforms agree."""
    return list(accumulate(10**12 // isqrt(10**6 * rank**3) for rank in range(1, size + 1)))


class _Grammar:
    """Draws phrases. Spacing and commas are left loose until `_tidy` sees the whole sentence."""

    def __init__(self, seed: int) -> None:
        # The only method of Random whose sequence Python promises to keep across versions.
        self.random = random.Random(seed).random

    def pick(self, ranked: Sequence[T]) -> T:
        bounds = _zipf_bounds(len(ranked))
        return ranked[bisect(bounds, int(self.random() * bounds[-1]))]

    def noun_phrase(self, kind: Kind, case: Case, *, nested: bool = False) -> NounPhrase:
        """A `nested` phrase, one after a preposition or in a relative clause, takes no clause."""
        noun = self.pick(lexicon.NOUNS[kind])
        plural, definite = self.random() < 0.3, self.random() < 0.65
        column = PLURAL if plural else noun.gender
        english, german = noun.english[plural], noun.german[plural]
        if plural and case == "dat" and not german.endswith(("n", "s")):
            german += "n"
        if self.random() < 0.3:
            adjective, stem = self.pick(lexicon.ADJECTIVES[kind])
            endings = ENDING_AFTER_DEFINITE if definite else ENDING_AFTER_INDEFINITE
            english, german = f"{adjective} {english}", f"{stem}{endings[case][column]} {german}"
        if definite:
            english = f"the {english}"
        elif not plural:
            english = f"{'an' if english[0] in 'aeiou' else 'a'} {english}"
        german = f"{(DEFINITE if definite else INDEFINITE)[case][column]} {german}"
        if not nested and self.random() < 0.1:
            # The English commas show where the clause ends, and so what a later phrase modifies.
            clause_en, clause_de = self.relative_clause(kind, column)
            english, german = f"{english}, {clause_en},", f"{german}, {clause_de},"
        return NounPhrase(english, german, plural)

    def relative_clause(self, kind: Kind, column: int) -> Pair:
        if kind == "being" and self.random() < 0.6:
            pronoun = NounPhrase("who", RELATIVE["nom"][column], column == PLURAL)
            return self.clause("verb-last", pronoun, nested=True)
        verb = self.pick(self.pick(_verb_classes_with_one_object(kind)))
        case = verb.objects[0][1]
        english, german = self.clause("verb-last", verb=verb._replace(objects=()), nested=True)
        pronoun_en = "whom" if kind == "being" else "which"
        return f"{pronoun_en} {english}", f"{RELATIVE[case][column]} {german}"

    def verb_forms(self, verb: Verb, plural: bool) -> tuple[str, str, str]:
        """Return the English verb group, the German finite verb, and any German non-finite verb."""
        draw = self.random()
        if draw < 0.2:
            modal_en, modal_de = self.pick(lexicon.MODALS)
            infinitive = verb.prefix + verb.german[1]
            return f"{modal_en[plural]} {verb.english[1]}", modal_de[plural], infinitive
        if draw < 0.4:
            auxiliary = ("ist", "sind") if verb.takes_sein else ("hat", "haben")
            english = f"{('has', 'have')[plural]} {verb.english_participle}"
            return english, auxiliary[plural], verb.german_participle
        return verb.english[plural], verb.german[plural], ""

    def circumstances(self) -> Pair:
        """Return up to five phrases, which German may put in any order."""
        phrases = [self.pick(table) for table in lexicon.CIRCUMSTANCES if self.random() < 0.7]
        scrambled = sorted(phrases, key=lambda _: self.random())
        return " ".join(en for en, _ in phrases), " ".join(de for _, de in scrambled)

    def clause(
        self,
        order: Order,
        subject: NounPhrase | None = None,
        *,
        verb: Verb | None = None,
        nested: bool = False,
        detailed: bool = False,
    ) -> Pair:
        subject = subject or self.noun_phrase("being", "nom", nested=nested)
        verb = verb or self.pick(self.pick(lexicon.VERB_CLASSES))
        verbs_en, finite, non_finite = self.verb_forms(verb, subject.plural)
        english, middle = f"{subject.english} {verbs_en}", ""
        for kind, case in verb.objects:
            phrase = self.noun_phrase(kind, case, nested=nested)
            english, middle = f"{english} {phrase.english}", f"{middle} {phrase.german}"
        if not nested and self.random() < (0.2 if verb.objects else 0.6):
            preposition_en, preposition_de, kind, case = self.pick(lexicon.PREPOSITIONS)
            phrase = self.noun_phrase(kind, case, nested=True)
            english += f" {preposition_en} {phrase.english}"
            middle += f" {preposition_de} {phrase.german}".replace(" in dem ", " im ")
        if detailed:
            phrases_en, phrases_de = self.circumstances()
            english, middle = f"{english} {phrases_en}", f"{middle} {phrases_de}"

        if order == "verb-last":
            end = f"{non_finite} {finite}" if non_finite else verb.prefix + finite
            return english, f"{subject.german} {middle} {end}"
        start = f"{subject.german} {finite}" if order == "main" else f"{finite} {subject.german}"
        return english, f"{start} {middle} {non_finite or verb.prefix}"

    def sentence(self) -> Pair:
        draw = self.random()
        if draw < 0.4:
            return self.clause("main", detailed=True)
        if draw < 0.6:
            adverb_en, adverb_de = self.pick(lexicon.ADVERBS)
            english, german = self.clause("inverted", detailed=True)
            return f"{adverb_en} {english}", f"{adverb_de} {german}"
        reported = draw < 0.72
        sub_en, sub_de = self.clause("verb-last", detailed=reported)
        if reported:
            who_en, who_de, plural = self.noun_phrase("being", "nom")
            says_en, says_de = self.pick(lexicon.REPORTING_VERBS)
            english = f"{who_en} {says_en[plural]} that {sub_en}"
            return english, f"{who_de} {says_de[plural]}, dass {sub_de}"
        link_en, link_de = self.pick(lexicon.CONJUNCTIONS)
        if draw < 0.88:
            english, german = self.clause("main")
            return f"{english} {link_en} {sub_en}", f"{german}, {link_de} {sub_de}"
        english, german = self.clause("inverted")
        return f"{link_en} {sub_en}, {english}", f"{link_de} {sub_de}, {german}"


@cache
def _verb_classes_with_one_object(kind: Kind) -> list[list[Verb]]:
    return [verbs for verbs in lexicon.VERB_CLASSES if [k for k, _ in verbs[0].objects] == [kind]]


def _tidy(text: str) -> str:
    text = re.sub(" ?,[ ,]*", ", ", " ".join(text.split())).rstrip(", ")
    return f"{text[0].upper()}{text[1:]}."


def generate() -> dict[str, list[Pair]]:
    """Return the (English, German) pairs of train, dev and test. No English sentence repeats."""
    grammar = _Grammar(SEED)
    translations: dict[str, str] = {}
    while len(translations) < TRAIN_PAIRS + 2 * HELD_OUT_PAIRS:
        english, german = map(_tidy, grammar.sentence())
        if max(english.count(" "), german.count(" ")) < MAX_WORDS:
            translations.setdefault(english, german)

    # Short sentences get used up as drawing goes on, so the held-out pairs are spread evenly.
    pairs = list(translations.items())
    stride = len(pairs) // HELD_OUT_PAIRS
    train = [pair for index, pair in enumerate(pairs) if index % stride > 1]
    return {"train": train, "dev": pairs[0::stride], "test": pairs[1::stride]}
