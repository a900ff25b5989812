"""The words of the toy corpus. Each table runs from its most to its least frequent entry.

Only words that the grammar's rules inflect correctly belong here: no weak nouns (der Junge, den
Jungen), no mass nouns, and no English word with two meanings.
"""

from typing import Literal, NamedTuple

Case = Literal["nom", "acc", "dat"]
Kind = Literal["being", "thing", "food", "place"]


class Noun(NamedTuple):
    english: tuple[str, str]  # singular, plural
    german: tuple[str, str]
    gender: int  # 0 masculine, 1 feminine, 2 neuter


class Verb(NamedTuple):
    english: tuple[str, str]  # third person singular, plural (which is also the infinitive)
    english_participle: str
    german: tuple[str, str]  # as `english`, without the separable prefix
    german_participle: str
    prefix: str
    takes_sein: bool
    objects: tuple[tuple[Kind, Case], ...]


def _rows(table: str) -> list[list[str]]:
    return [row.split() for row in table.split(",")]


def _with_s(word: str) -> str:
    if word.endswith("y") and word[-2] not in "aeiou":
        return word[:-1] + "ies"
    return word + ("es" if word.endswith(("s", "x", "ch", "sh", "o")) else "s")


def _nouns(table: str) -> list[Noun]:
    """Rows are `english[/irregular plural] article singular plural`."""
    nouns = []
    for english, article, singular, plural in _rows(table):
        one, _, many = english.partition("/")
        gender = ("der", "die", "das").index(article)
        nouns.append(Noun((one, many or _with_s(one)), (singular, plural), gender))
    return nouns


def _verbs(table: str, *objects: tuple[Kind, Case]) -> list[Verb]:
    """Rows are `english participle [prefix|]infinitive third-person auxiliary participle`."""
    verbs = []
    for base, done, infinitive, third, auxiliary, participle in _rows(table):
        prefix, _, plural = infinitive.rpartition("|")
        english, german = (_with_s(base), base), (third, plural)
        verbs.append(Verb(english, done, german, participle, prefix, auxiliary == "ist", objects))
    return verbs


NOUNS: dict[Kind, list[Noun]] = {
    "being": _nouns("""
        man/men der Mann Männer, woman/women die Frau Frauen, child/children das Kind Kinder,
        dog der Hund Hunde, cat die Katze Katzen, girl das Mädchen Mädchen,
        teacher der Lehrer Lehrer, mother die Mutter Mütter, friend der Freund Freunde,
        horse das Pferd Pferde, father der Vater Väter, sister die Schwester Schwestern,
        brother der Bruder Brüder, bird der Vogel Vögel, daughter die Tochter Töchter,
        son der Sohn Söhne, doctor der Arzt Ärzte, aunt die Tante Tanten, baby das Baby Babys,
        uncle der Onkel Onkel, guest der Gast Gäste, mouse/mice die Maus Mäuse,
        baker der Bäcker Bäcker, queen die Königin Königinnen, king der König Könige,
        rabbit das Kaninchen Kaninchen, cow die Kuh Kühe, driver der Fahrer Fahrer,
        duck die Ente Enten, painter der Maler Maler, fox der Fuchs Füchse, goat die Ziege Ziegen,
        singer der Sänger Sänger, chicken das Huhn Hühner, waiter der Kellner Kellner,
        niece die Nichte Nichten, gardener der Gärtner Gärtner, goose/geese die Gans Gänse,
        donkey der Esel Esel, lamb das Lamm Lämmer, owl die Eule Eulen, frog der Frosch Frösche,
        tailor der Schneider Schneider, camel das Kamel Kamele, hedgehog der Igel Igel"""),
    "thing": _nouns("""
        book das Buch Bücher, ball der Ball Bälle, bag die Tasche Taschen, car das Auto Autos,
        table der Tisch Tische, flower die Blume Blumen, picture das Bild Bilder,
        chair der Stuhl Stühle, lamp die Lampe Lampen, letter der Brief Briefe,
        key der Schlüssel Schlüssel, cup die Tasse Tassen, shirt das Hemd Hemden, hat der Hut Hüte,
        bottle die Flasche Flaschen, bicycle das Fahrrad Fahrräder, shoe der Schuh Schuhe,
        clock die Uhr Uhren, dress das Kleid Kleider, coat der Mantel Mäntel, box die Kiste Kisten,
        bed das Bett Betten, plate der Teller Teller, newspaper die Zeitung Zeitungen,
        boat das Boot Boote, spoon der Löffel Löffel, fork die Gabel Gabeln, basket der Korb Körbe,
        pillow das Kissen Kissen, candle die Kerze Kerzen, mirror der Spiegel Spiegel,
        towel das Handtuch Handtücher, doll die Puppe Puppen, suitcase der Koffer Koffer,
        violin die Geige Geigen, tent das Zelt Zelte, carpet der Teppich Teppiche,
        blanket die Decke Decken, bucket der Eimer Eimer, umbrella der Schirm Schirme"""),
    "food": _nouns("""
        apple der Apfel Äpfel, egg das Ei Eier, banana die Banane Bananen, cake der Kuchen Kuchen,
        potato die Kartoffel Kartoffeln, roll das Brötchen Brötchen, tomato die Tomate Tomaten,
        biscuit der Keks Kekse, pear die Birne Birnen, nut die Nuss Nüsse, mushroom der Pilz Pilze,
        cherry die Kirsche Kirschen, onion die Zwiebel Zwiebeln, peach der Pfirsich Pfirsiche,
        radish das Radieschen Radieschen"""),
    "place": _nouns("""
        house das Haus Häuser, garden der Garten Gärten, school die Schule Schulen,
        park der Park Parks, kitchen die Küche Küchen, village das Dorf Dörfer,
        forest der Wald Wälder, city die Stadt Städte, hotel das Hotel Hotels,
        shop der Laden Läden, church die Kirche Kirchen, museum das Museum Museen,
        station der Bahnhof Bahnhöfe, library die Bibliothek Bibliotheken, office das Büro Büros,
        tower der Turm Türme, barn die Scheune Scheunen, castle das Schloss Schlösser,
        factory die Fabrik Fabriken, hut die Hütte Hütten"""),
}

_INTRANSITIVE = """
    sleep slept schlafen schläft hat geschlafen, play played spielen spielt hat gespielt,
    arrive arrived an|kommen kommt ist angekommen, work worked arbeiten arbeitet hat gearbeitet,
    sing sung singen singt hat gesungen, run run rennen rennt ist gerannt,
    wait waited warten wartet hat gewartet, laugh laughed lachen lacht hat gelacht,
    dance danced tanzen tanzt hat getanzt, return returned zurück|kehren kehrt ist zurückgekehrt"""
_ON_BEINGS = """
    see seen sehen sieht hat gesehen, visit visited besuchen besucht hat besucht,
    hear heard hören hört hat gehört, call called an|rufen ruft hat angerufen,
    ask asked fragen fragt hat gefragt, invite invited ein|laden lädt hat eingeladen,
    greet greeted begrüßen begrüßt hat begrüßt, understand understood verstehen versteht hat
    verstanden, praise praised loben lobt hat gelobt, wake woken auf|wecken weckt hat aufgeweckt"""
_TO_BEINGS = """
    help helped helfen hilft hat geholfen, follow followed folgen folgt ist gefolgt,
    thank thanked danken dankt hat gedankt, answer answered antworten antwortet hat geantwortet,
    trust trusted vertrauen vertraut hat vertraut, forgive forgiven verzeihen verzeiht hat
    verziehen"""
_ON_THINGS = """
    buy bought kaufen kauft hat gekauft, find found finden findet hat gefunden,
    need needed brauchen braucht hat gebraucht, carry carried tragen trägt hat getragen,
    take taken nehmen nimmt hat genommen, unpack unpacked aus|packen packt hat ausgepackt,
    lose lost verlieren verliert hat verloren, forget forgotten vergessen vergisst hat vergessen,
    hide hidden verstecken versteckt hat versteckt, choose chosen aus|wählen wählt hat ausgewählt"""
_ON_FOOD = """
    eat eaten essen isst hat gegessen, cut cut schneiden schneidet hat geschnitten,
    order ordered bestellen bestellt hat bestellt, weigh weighed ab|wiegen wiegt hat abgewogen"""
_GIVING = """
    give given geben gibt hat gegeben, show shown zeigen zeigt hat gezeigt,
    bring brought bringen bringt hat gebracht, send sent schicken schickt hat geschickt,
    offer offered an|bieten bietet hat angeboten"""

VERB_CLASSES = [
    _verbs(_ON_BEINGS, ("being", "acc")),
    _verbs(_ON_THINGS, ("thing", "acc")),
    _verbs(_INTRANSITIVE),
    _verbs(_TO_BEINGS, ("being", "dat")),
    _verbs(_GIVING, ("being", "dat"), ("thing", "acc")),
    _verbs(_ON_FOOD, ("food", "acc")),
]

# English, German stem.
_INANIMATE = _rows("""
    new neu, big groß, old alt, small klein, beautiful schön, red rot, green grün, white weiß,
    blue blau, expensive teur, dirty schmutzig, yellow gelb, modern modern, dark dunkl,
    simple einfach, wet nass, narrow schmal, colourful bunt""")
ADJECTIVES: dict[Kind, list[list[str]]] = {
    "being": _rows("""
        small klein, old alt, young jung, big groß, tired müd, happy glücklich, clever klug,
        friendly freundlich, hungry hungrig, quiet ruhig, strong stark, polite höflich,
        curious neugierig, brave mutig, shy schüchtern"""),
    "thing": _INANIMATE,
    "food": _rows("fresh frisch, small klein, sweet süß, big groß, cold kalt, tasty lecker"),
    "place": _INANIMATE,
}

PREPOSITIONS: list[tuple[str, str, Kind, Case]] = [
    ("in", "in", "place", "dat"),
    ("with", "mit", "being", "dat"),
    ("for", "für", "being", "acc"),
    ("behind", "hinter", "place", "dat"),
    ("without", "ohne", "thing", "acc"),
    ("in front of", "vor", "place", "dat"),
    ("next to", "neben", "thing", "dat"),
]

# English singular and plural, German singular and plural.
MODALS = [
    (("can", "can"), ("kann", "können")),
    (("wants to", "want to"), ("will", "wollen")),
    (("must", "must"), ("muss", "müssen")),
    (("will", "will"), ("wird", "werden")),
    (("should", "should"), ("soll", "sollen")),
]
REPORTING_VERBS = [
    (("says", "say"), ("sagt", "sagen")),
    (("knows", "know"), ("weiß", "wissen")),
    (("believes", "believe"), ("glaubt", "glauben")),
    (("hopes", "hope"), ("hofft", "hoffen")),
]

ADVERBS = _rows("today heute, now jetzt, perhaps vielleicht, sometimes manchmal, then dann")
CONJUNCTIONS = _rows("because weil, if wenn, although obwohl, while während, before bevor")

# Phrases of time, duration, concession, cause and defiance, as `english = german`.
CIRCUMSTANCES = [
    [tuple(phrase.strip().split(" = ")) for phrase in table.split(",")]
    for table in (
        """on the first Monday = am ersten Montag, on the last Friday = am letzten Freitag,
        on the second Sunday = am zweiten Sonntag""",
        """during the long holidays = während der langen Ferien,
        during the short break = während der kurzen Pause""",
        """despite the bad weather = trotz des schlechten Wetters,
        despite the loud noise = trotz des lauten Lärms,
        despite the heavy rain = trotz des starken Regens""",
        """out of pure curiosity = aus purer Neugier, out of sheer boredom = aus reiner Langeweile,
        out of old habit = aus alter Gewohnheit""",
        """against all good advice = gegen jeden guten Rat,
        against every new rule = gegen jede neue Regel""",
    )
]
