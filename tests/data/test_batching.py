import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ablations.data.batching import Sentences, scoring_batches, training_batches

pairs = st.lists(st.tuples(st.integers(1, 50), st.integers(1, 50)), min_size=1, max_size=200)


@given(pairs, st.integers(1, 600), st.integers(0, 2**32 - 1))
def test_an_epoch_holds_each_pair_once_in_batches_of_even_size(pairs, batch_tokens, seed):
    source, target = np.array(pairs).T
    stream, seen, sizes = training_batches(source, target, batch_tokens, seed), [], []
    while len(seen) < len(pairs):
        batch = next(stream)
        seen += batch.tolist()
        sizes.append(target[batch].sum())
    assert sorted(seen) == list(range(len(pairs)))
    ideal = target.sum() / np.ceil(target.sum() / batch_tokens)
    assert min(sizes) > 0
    assert np.abs(np.array(sizes) - ideal).max() <= target.max()


def test_the_order_follows_the_seed_and_changes_each_epoch():
    lengths = np.random.default_rng(0).integers(5, 30, 500)

    def order(seed):
        batches = itertools.islice(training_batches(lengths, lengths, 200, seed), 100)
        return np.concatenate(list(batches)).tolist()

    assert order(0) == order(0) != order(1)
    assert order(0)[:500] != order(0)[500:1000]


@given(st.lists(st.integers(1, 300), min_size=1, max_size=50), st.integers(1, 400))
def test_scoring_leaves_no_sentence_out(lengths, batch_tokens):
    batches = scoring_batches(np.array(lengths), batch_tokens)
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    assert all(map(len, batches))


@given(st.lists(st.lists(st.integers(0, 99), min_size=1, max_size=9), min_size=1), st.data())
def test_take_gives_the_chosen_sentences(rows, data):
    chosen = data.draw(st.lists(st.integers(0, len(rows) - 1), min_size=1))
    ids, lengths = Sentences.of(rows).take(np.array(chosen))
    assert [part.tolist() for part in np.split(ids, lengths.cumsum()[:-1])] == [
        rows[i] for i in chosen
    ]
