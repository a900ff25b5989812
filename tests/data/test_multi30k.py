"""Multi30k's dev sets and languages, on small files of the real layout in a mirror."""

import gzip
import hashlib
import re
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
from corpora import TINY, sentences, training_text
from studies import planned

import ablations
from ablations import UserError, load_config
from ablations.config.changes import parse_overrides
from ablations.config.schema import DEV_SETS
from ablations.data import multi30k
from ablations.data.corpora import fingerprint
from ablations.data.download import DataUnavailable
from ablations.data.prepared import prepare
from ablations.data.summary import summarise
from ablations.store.records import Study
from ablations.sweeps import requests

SIZES = {"train": 300, "val": 9, "test2016": 5, "test2017": 7, "mscoco": 3, "test2018": 6}
REAL_CHECKSUMS = multi30k.SHA256
SMALL = {"data.corpus": "multi30k", "data.dev_sets": DEV_SETS}

pytestmark = pytest.mark.usefixtures("workdir", "cache")


def lines(name, language):
    """The French of these files is the German, backwards."""
    start = sum([*SIZES.values()][: [*SIZES].index(name)])
    english, german = map(list, zip(*sentences(SIZES[name], start), strict=True))
    french = [" ".join(line.split()[::-1]) for line in german]
    return {"en": english, "de": german, "fr": french}[language]


@pytest.fixture
def mirror(workdir, monkeypatch):
    (folder := workdir / "mirror/multi30k").mkdir(parents=True)
    monkeypatch.setenv("ABLATIONS_MIRROR", str(folder.parent))
    checksums = {}
    for name, stem in multi30k.STEMS.items():
        for language in ("en", "de", "fr"):
            content = gzip.compress("".join(f"{x}\n" for x in lines(name, language)).encode())
            (path := folder / f"{stem}.{language}.gz").write_bytes(content)
            checksums[path.name] = hashlib.sha256(content).hexdigest()
    assert checksums.keys() == multi30k.SHA256.keys()
    monkeypatch.setattr(multi30k, "SHA256", checksums)
    Path("tiny.yaml").write_text(TINY)
    return folder


def small(**data):
    return load_config("tiny.yaml", SMALL | {f"data.{key}": value for key, value in data.items()})


def test_the_dev_set_is_the_named_sets_and_the_test_set_stays(mirror):
    data = small(dev_sets=["test2018", "val"], test=True).data
    dev, test = prepare(data).held_out.values()
    assert dev.source_lines == lines("val", "en") + lines("test2018", "en")
    assert dev.references == lines("val", "de") + lines("test2018", "de")
    assert summarise(data)["dev"]["sets"] == {"val": 9, "test2018": 6}
    assert (test.references, test.sets) == (lines("test2016", "de"), ())


def test_a_joined_line_stays_within_its_set(mirror):
    dev = prepare(small(concat=4).data).held_out["dev"]
    assert dev.sets == (("val", 3), ("test2017", 2), ("mscoco", 1), ("test2018", 2))
    assert dev.references[2:4] == [lines("val", "de")[8], " ".join(lines("test2017", "de")[:4])]


def test_each_pair_of_languages_has_its_own_text_in_one_cache(mirror):
    for source, target in (("en", "de"), ("en", "fr"), ("fr", "en"), ("de", "fr")):
        corpus = prepare(small(source=source, target=target, test=True, dev_sets="mscoco").data)
        assert training_text(corpus)[7] == (lines("train", source)[7], lines("train", target)[7])
        for held_out, name in zip(corpus.held_out.values(), ("mscoco", "test2016"), strict=True):
            assert held_out.source_lines == lines(name, source)
            assert held_out.references == lines(name, target)


def test_only_the_named_sets_are_fetched_and_each_is_checked(mirror):
    (mirror / "test_2017_mscoco.de.gz").write_bytes((mirror / "val.de.gz").read_bytes())
    prepare(small(dev_sets=["val", "test2017"]).data)
    with pytest.raises(DataUnavailable, match=r"mscoco.de.gz: wrong checksum"):
        prepare(small().data)


def test_the_sets_count_and_their_spelling_does_not():
    def of(sets):
        return fingerprint(load_config("quick", {"data.dev_sets": sets}).data)

    assert of(None) == of("val") == of(["val"]) == "f247d753c2831f5f"  # as the published studies
    assert of(["mscoco", "val"]) == of(["val", "mscoco"])
    assert len({of(sets) for sets in (None, "mscoco", ["val", "mscoco"], DEV_SETS)}) == 4


@pytest.mark.parametrize(
    "change", [{"data.corpus": "toy"}, {"data.train": "a.tsv"}, {"data.dev": "a.tsv"}]
)
def test_other_data_replaces_the_inherited_sets(change):
    assert load_config("multi30k", {"data.corpus": "multi30k"}).data.dev_sets == DEV_SETS
    assert load_config("multi30k", change).data.dev_sets is None


def test_named_sets_replace_an_inherited_dev_file():
    Path("mine.yaml").write_text("extends: quick\ndata.dev: a.tsv")
    assert load_config("mine.yaml", {"data.dev_sets": "mscoco"}).data.dev is None


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"dev_sets": ["val", "test2016"]}, "test2016 is kept apart as the test set"),
        ({"dev_sets": ["val", "coco"]}, "some of val, test2017, mscoco, test2018, or null"),
        ({"dev_sets": []}, '"data.dev_sets" cannot be []'),
        ({"dev_sets": [["val"]]}, "a list of some of val"),
        ({"dev_sets": "mscoco", "corpus": "toy"}, "sets of multi30k, which toy lacks"),
        ({"dev_sets": "mscoco", "train": "a.tsv"}, "which your corpus lacks"),
        ({"dev_sets": "mscoco", "dev": "a.tsv"}, '"data.dev" are both set; keep one'),
        ({"target": "cs"}, "multi30k has only en, de and fr"),
        ({"target": "fr", "corpus": "wmt14"}, "wmt14 has only en and de"),
    ],
)
def test_a_mistake_is_refused(data, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config("quick", {"data": data})


def test_a_sweep_cannot_vary_the_sets():
    sweep = {"method": "grid", "parameters": {"data.dev_sets": {"values": ["val", "mscoco"]}}}
    with pytest.raises(UserError, match="all variants of a study share their data"):
        planned(sweep, config="quick")


def test_french_does_not_fall_back_to_the_synthetic_corpus():
    changes = parse_overrides(["data.target=fr"])
    with pytest.raises(DataUnavailable, match="cannot get multi30k/val"):
        requests.sweeps(["heads"], None, changes, None, None)


@pytest.mark.slow
def test_a_record_has_each_sets_own_scores(mirror, cache, monkeypatch):
    """A run's process knows only the real checksums, so it is given the corpus prepared."""
    config = load_config("tiny.yaml", SMALL | {"train.steps": 120, "train.eval_every": 120})
    prepare(config.data)
    (folder,), stand_in = cache.glob("prepared/*-v2"), fingerprint(config.data)
    with monkeypatch.context() as patch:
        patch.setattr(multi30k, "SHA256", REAL_CHECKSUMS)
        patch.setenv("WANDB_MODE", "disabled")
        folder.rename(folder.with_name(folder.name.replace(stand_in, fingerprint(config.data))))
        record = ablations.train(config, study="s")
    arrays, scores = Study("s").sentences(record["id"]), record["metrics"]
    assert arrays["dev_set"].tolist() == [0] * 9 + [1] * 7 + [2] * 3 + [3] * 6
    translations = np.array(Path("runs/s", record["id"], "dev.hyp").read_text("utf-8").splitlines())
    for index, name in enumerate(DEV_SETS):
        own = arrays["dev_set"] == index
        bleu = sacrebleu.corpus_bleu(translations[own].tolist(), [lines(name, "de")]).score
        ppl = np.exp(arrays["dev_nll"][own].sum() / arrays["dev_tokens"][own].sum())
        assert scores[f"dev_bleu_{name}"] == pytest.approx(bleu)
        assert scores[f"dev_ppl_{name}"] == pytest.approx(ppl, rel=1e-5)
    assert len({scores[f"dev_chrf_{name}"] for name in DEV_SETS}) == 4
    assert ablations.table3("s").bleu[0] == pytest.approx(scores["dev_bleu"])
