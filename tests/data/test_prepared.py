import numpy as np
import pytest

from ablations import UserError, load_config
from ablations.config.tokens import EOS
from ablations.data.corpora import read_split
from ablations.data.prepared import prepare
from ablations.data.subwords import Subwords


@pytest.mark.parametrize("languages", [{}, {"data.source": "de", "data.target": "en"}])
def test_prepared_pairs_decode_to_the_corpus(languages):
    config = load_config("toy", languages | {"data.test": True}).data
    data = prepare(config)
    splits = {split: list(read_split(config, split)) for split in ("train", "dev", "test")}
    assert len(data.source.lengths) == len(splits["train"])
    for index in (0, 77, len(splits["train"]) - 1):
        sides = [side.take(np.array([index]))[0].tolist() for side in (data.source, data.target)]
        assert tuple(map(data.subwords.decode, sides)) == splits["train"][index]
        assert [side[-1] for side in sides] == [EOS, EOS]
    for split, held_out in data.held_out.items():
        assert list(zip(held_out.source_lines, held_out.references, strict=True)) == splits[split]
    assert any(" the " in line for line in data.held_out["test"].references) == bool(languages)


def test_subwords_rewrite_nothing_but_white_space():
    line = "½ ﬁsh „Straße“ ²"
    subwords = Subwords.learn([line, "a plain line"] * 5, 30)
    assert subwords.decode(subwords.encode([line.replace(" ", "\t\u00a0")])[0]) == line


@pytest.mark.parametrize(("size", "limit"), [(9000, "at most"), (8, "at least")])
def test_an_impossible_vocabulary_gets_its_limit(size, limit):
    with pytest.raises(UserError, match=rf"data.vocab_size.*{limit} (\d+)") as refusal:
        Subwords.learn(["the quick brown fox"] * 9, size)
    assert Subwords.learn(["the quick brown fox"] * 9, int(str(refusal.value).split()[-1])).model
