import itertools

import pytest
import torch
from models import pack, sentences, small_model

from ablations.config.schema import DecodeConfig
from ablations.config.tokens import BOS, EOS, MAX_PIECES
from ablations.model.beam_search import IncrementalDecoder, beam_search

VARIANTS = [
    {},
    {"window": 1},
    {"window": 4},
    {"norm": "pre", "d_k": 3, "d_v": 19},
    {"positions": "learned"},
    {"positions": "none", "heads": 1},
    {"positions": "rotary", "window": 5, "window_in": "decoder", "encoder_layer": "reformer"},
    {"positions": "rotary", "d_k": 5, "attention_dropout": 0.5},
    {"positions": "alibi", "kv_heads": 2, "activation": "swiglu", "tie": "none", "bias": False},
    {"positions": "alibi", "window": 4, "norm_type": "rms", "tie": "decoder"},
    {"positions": "relative", "max_relative": 3, "qk_norm": True, "encoder_layers": 1},
    {"positions": "relative", "window": 7, "max_relative": 2, "decoder_layers": 1},
    {"positions": "rotary", "qk_norm": True, "kv_heads": 1, "norm": "pre", "norm_type": "rms"},
]
# On short sentences in eval mode, the fast forms without C are the plain ones.
c_and_plain = pytest.mark.parametrize("each_path", ["c", "plain"], indirect=True)


def varied_model(vocab, **changes):
    """An untrained model only repeats itself. This one ends early, late or not at all."""
    model = small_model(vocab, **changes)
    for layer in model.decoder:
        layer.feed_forward.out.weight.data *= 4
        layer.cross_attention.out.weight.data *= 3
    return model


@torch.no_grad()
def log_probabilities(model, hypotheses):
    """Return those of the piece after each (source, prefix), computed without any cache."""
    targets = pack([[*prefix, EOS] for _, prefix in hypotheses])
    states = model(pack([source for source, _ in hypotheses]), targets)
    return model.logits(states[targets.layout.starts[1:] - 1]).log_softmax(-1)


def plain_beam_search(model, source, decode):
    """Follow the stated rule, for one sentence, with no cache or pruning."""
    live, finished, limit = [(0.0, [])], [], len(source) + decode.max_extra
    for length in range(1, limit + 1):
        extensions = []
        following = log_probabilities(model, [(source, prefix) for _, prefix in live])
        for (score, prefix), log_p in zip(live, following.tolist(), strict=True):
            too_short = len(prefix) < decode.min_length
            pieces = [EOS] if length == limit else range(EOS + too_short, len(log_p))
            extensions += [(score + log_p[piece], [*prefix, piece]) for piece in pieces]
        kept = sorted(extensions, reverse=True)[: decode.beam]
        penalty = ((5 + length) / 6) ** decode.alpha
        finished += [(score / penalty, ids[:-1]) for score, ids in kept if ids[-1] == EOS]
        live = [(score, ids) for score, ids in kept if ids[-1] != EOS]
        if not live:
            break
    return max(finished)[1]


@pytest.mark.parametrize("changes", VARIANTS)
@c_and_plain
@torch.no_grad()
def test_cached_decoding_equals_uncached(each_path, changes):
    model, sources = small_model(**changes), sentences(4, 11, 7)
    decoder = IncrementalDecoder(model, pack(sources))
    hypotheses = [(source, []) for source in sources]
    decoder.step(torch.arange(3), torch.full((3,), BOS))
    # Hypotheses split, swap and die, and so does a whole sentence.
    for parents in [[0, 0, 1, 2, 2], [1, 0, 2, 4, 4], [0, 1, 1, 4], *[[1, 0, 2, 3]] * 20]:
        ids = torch.randint(EOS, 20, (len(parents),))
        grown = zip(parents, ids.tolist(), strict=True)
        hypotheses = [(hypotheses[p][0], [*hypotheses[p][1], piece]) for p, piece in grown]
        ours = model.logits(decoder.step(torch.tensor(parents), ids)).log_softmax(-1)
        torch.testing.assert_close(ours, log_probabilities(model, hypotheses), atol=1e-4, rtol=0)
    assert decoder.cache.keys.longest <= changes.get("window", 24)


@torch.no_grad()
def test_a_window_bounds_the_cache_however_long_the_output():
    decoder, sizes = IncrementalDecoder(small_model(layers=1, window=5), pack(sentences(4))), []
    decoder.step(torch.tensor([0]), torch.tensor([BOS]))
    for step in range(200):
        decoder.step(torch.tensor([0, min(step, 1)]), torch.tensor([7, 8]))
        sizes.append(max(map(len, decoder.cache.tables.values())))
    assert max(sizes) == max(sizes[:30]) <= 2 * (2 * 5 + 16)


@pytest.mark.parametrize("changes", VARIANTS[::2])
@pytest.mark.parametrize(("beam", "alpha"), [(1, 0.6), (4, 0.6), (3, 2.0)])
@c_and_plain
def test_batched_equals_single_equals_the_plain_rule(each_path, changes, beam, alpha):
    model, sources = varied_model(12, **changes), sentences(1, 6, 3, 6, 2, vocab=12)
    decode = DecodeConfig(beam=beam, alpha=alpha, max_extra=3)
    batched = beam_search(model, pack(sources), decode)
    assert batched == [beam_search(model, pack([source]), decode)[0] for source in sources]
    assert batched == [plain_beam_search(model, source, decode) for source in sources]


@pytest.mark.parametrize("least", [1, 5])
@c_and_plain
def test_a_least_length_holds_unless_the_limit_comes_first(each_path, least):
    model, sources = varied_model(12), sentences(1, 6, 3, vocab=12)
    model.decoder[-1].residuals[2].norm.bias.data = 5 * model.embedding.weight.data[EOS]
    assert beam_search(model, pack(sources), DecodeConfig()) == [[], [], []]
    decode = DecodeConfig(max_extra=3, min_length=least)
    found = beam_search(model, pack(sources), decode)
    assert found == [plain_beam_search(model, source, decode) for source in sources]
    assert all(len(ids) >= min(least, len(s) + 2) for ids, s in zip(found, sources, strict=True))


@pytest.mark.parametrize("alpha", [0.0, 0.6, 4.0])
@c_and_plain
def test_a_wide_beam_equals_exhaustive_search(each_path, alpha):
    decode, found = DecodeConfig(beam=200, alpha=alpha, max_extra=2), []
    targets = [[*ids, EOS] for n in range(5) for ids in itertools.product([4, 5, 6], repeat=n)]
    for _ in range(6):
        model, (source,) = varied_model(7), sentences(3, vocab=7)
        packed = pack(targets)
        log_p = model.logits(model(pack([source] * len(targets)), packed)).log_softmax(-1)
        totals = packed.layout.sentence.bincount(
            log_p.gather(1, packed.ids[:, None])[:, 0].detach()
        )
        best = targets[(totals / ((5 + packed.layout.starts.diff()) / 6) ** alpha).argmax()]
        assert beam_search(model, pack([source]), decode) == [best[:-1]]
        found.append(len(best))
    assert alpha < 1 or max(found) > 1


@c_and_plain
def test_a_model_that_never_ends_is_cut_off_past_the_position_table(each_path):
    model = small_model(positions="learned", layers=1)
    model.decoder[0].residuals[2].norm.bias.data = -50 * model.embedding.weight.data[EOS]
    decode = DecodeConfig(beam=2, max_extra=50)
    short, long = beam_search(model, pack(sentences(1, MAX_PIECES - 20)), decode)
    assert (len(short), len(long)) == (50, MAX_PIECES - 21 + 50)
    assert min(long) > EOS
