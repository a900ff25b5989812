"""Trying a user's plug-ins on a small batch, to refuse one that would spoil a run."""

import io
import pickle
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ablations.config import plugins
from ablations.config.schema import Config
from ablations.errors import UserError
from ablations.model.packing import AttentionPattern, Layout
from ablations.model.plugins import Attention, Mixer, PositionWise
from ablations.training.optimizers import build_optimizer

_LENGTHS = [5, 1, 12]
_NOT_FINITE = "is not finite; check for rows that are wholly masked, and for division by zero"


def check_plugins(config: Config) -> None:
    """Raise `UserError`, with the cause, for the first of the config's plug-ins that is faulty."""
    for key, reference in config.plugins.items():
        find_problem, call = _CHECKS[key]
        try:
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                torch.default_generator.manual_seed(0)
                problem = find_problem(config)
        except UserError:
            raise
        except Exception as error:
            problem = f"it raised {plugins.explain(error, reference)}; it is called as {call}"
        if problem:
            raise plugins.refusal(reference, problem, f'"{key}"')


def _differ(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).norm() > 1e-3 * second.norm())


def _training_problem(
    module: nn.Module, call: Callable[[], Tensor], inputs: Sequence[Tensor]
) -> str | None:
    """Try a forward and a backward pass, and leave the module in eval mode."""
    module.train()
    if (out := call()).requires_grad:
        out.backward(torch.randn_like(out))
    weights = {name: w for name, w in module.named_parameters() if w.requires_grad}
    if idle := [name for name, weight in weights.items() if weight.grad is None]:
        return f'its parameter "{idle[0]}" gets no gradient; use it or remove it'
    gradients = [each.grad for each in (*inputs, *weights.values()) if each.grad is not None]
    if not all(each.isfinite().all() for each in (out, *gradients)):
        return f"its output or gradient {_NOT_FINITE}"
    module.eval()
    return None if call().isfinite().all() else f"in eval mode, its output {_NOT_FINITE}"


def _mixer_problem(config: Config) -> str | None:
    mixer, layout = Mixer(config.model_with_extra), Layout.of(_LENGTHS)
    x = torch.randn(sum(_LENGTHS), config.model.d_model, requires_grad=True)
    if problem := _training_problem(mixer.layer, lambda: mixer(x, layout), [x]):
        return problem
    alone = torch.cat([mixer(rows, Layout.of([len(rows)])) for rows in x.split(_LENGTHS)])
    if not alone.isfinite().all():
        return f"in eval mode, its output {_NOT_FINITE}"
    if _differ(mixer(x, layout), alone):
        return (
            "in eval mode, a sentence's output depends on its padding, its batch or chance; "
            "use the mask, which is True at tokens"
        )
    return None


def _position_wise_problem(config: Config, key: str) -> str | None:
    block = PositionWise(config.model_with_extra, key)
    x = torch.randn(sum(_LENGTHS), config.model.d_model, requires_grad=True)
    if problem := _training_problem(block.layer, lambda: block(x.clone()), [x]):
        return problem
    given = x.detach().clone()
    together = block(given)
    if not torch.equal(given, x):
        return "it changes x in place, which the residual connection still needs; make a new tensor"
    if _differ(together, torch.cat([block(row.clone()) for row in x.split(1)])):
        return (
            "in eval mode, a token's output depends on other tokens or on chance; x holds many "
            "sentences end to end, so work along its last dimension alone"
        )
    return None


def _attention_problem(config: Config) -> str | None:
    attention, layout = Attention(config.model_with_extra), Layout.of(_LENGTHS)
    (d_k, d_v), shape = config.model.head_sizes, (len(_LENGTHS), config.model.heads, layout.longest)
    Q, K, V = (torch.randn(*shape, size, requires_grad=True) for size in (d_k, d_k, d_v))
    padding, causal = (AttentionPattern.of(None, causal=c).mask(layout) for c in (False, True))
    if problem := _training_problem(attention.layer, lambda: attention(Q, K, V, causal), [Q, K, V]):
        return problem

    def looks_past(mask: Tensor, sentence: int, length: int) -> bool:
        """Return whether a sentence's first outputs change with anything that lies after them."""
        outputs = []
        for seed in (1, 2):
            torch.manual_seed(seed)
            inputs = [3 * torch.randn_like(x) for x in (Q, K, V)]
            for changed, x in zip(inputs, (Q, K, V), strict=True):
                changed[sentence, :, :length] = x[sentence, :, :length]
            torch.manual_seed(0)  # for the same dropout
            outputs.append(attention(*inputs, mask)[sentence, :, :length])
        return _differ(*outputs)

    advice = "give no weight where the mask is False"
    for is_training in (True, False):
        attention.train(is_training)
        if looks_past(padding, 0, _LENGTHS[0]):
            return f"it looks at padding, or at other sentences; {advice}"
        if looks_past(causal, 2, 4):
            return f"it looks at the future; {advice}"

    # Beam search passes only the newest query, with only the keys that it may look at.
    windowed = AttentionPattern.of(5, causal=True).mask(layout)
    for mask, first in ((causal, 0), (windowed, 1)):
        keys = slice(0, 1), slice(None), slice(first, 4)
        step = attention(Q[:1, :, 3:4], K[keys], V[keys], mask[:1, :, 3:4, first:4])
        if _differ(step, attention(Q, K, V, mask)[:1, :, 3:4]):
            return (
                "in eval mode, a query's output depends on chance, on its position or on the "
                "padded length; beam search passes it alone, with just the keys that it may see"
            )
    return None


def _loss_problem(config: Config) -> str | None:
    loss = plugins.build(config.train_with_extra, "train.loss", object, config.train)
    logits = torch.randn(128, config.data.vocab_size, requires_grad=True)
    targets = torch.randint(1, config.data.vocab_size, (128,))
    total = loss(logits.clone(), targets)
    if not (isinstance(total, Tensor) and total.ndim == 0 and total.requires_grad):
        return "it must return one number, as a tensor with a gradient: the sum over tokens"
    module = loss if isinstance(loss, nn.Module) else nn.Module()
    if problem := _training_problem(module, lambda: loss(logits.clone(), targets), [logits]):
        return problem
    once, twice = (loss(logits.repeat(n, 1), targets.repeat(n)) for n in (1, 2))
    if (twice - 2 * once).abs() > 0.2 * once.abs():
        return 'twice the tokens must give twice the loss; sum over them, as reduction="sum" does'
    return None


def _optimizer_problem(config: Config) -> str | None:
    model, train = nn.Linear(4, 4), config.train_with_extra

    def moves_the_weights(optimizer: torch.optim.Optimizer) -> bool:
        before = nn.utils.parameters_to_vector(model.parameters())
        model.zero_grad()
        optimizer.step(closure=lambda: model(torch.randn(8, 4)).square().sum().backward())
        return not torch.equal(before, nn.utils.parameters_to_vector(model.parameters()))

    optimizer, _ = build_optimizer(model, config.model.d_model, train)
    if train.weight_decay and "weight_decay" not in optimizer.defaults:
        return 'it has no weight_decay, so it would ignore "train.weight_decay"; set that to 0'
    if not (moves_the_weights(optimizer) and model.weight.isfinite().all()):
        return "a step leaves the weights as they were, or not finite"
    try:
        torch.save(optimizer.state_dict(), stored := io.BytesIO())
        optimizer.load_state_dict(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
    except (pickle.PickleError, AttributeError):
        return "a run could not resume from its state; keep only tensors and numbers there"
    optimizer, _ = build_optimizer(model, config.model.d_model, train)
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    if moves_the_weights(optimizer):
        return 'it ignores the schedule; read group["lr"] at each step'
    return None


_CHECKS: dict[str, tuple[Callable[[Config], str | None], str]] = {
    "model.encoder_layer": (_mixer_problem, "layer(x, mask)"),
    "model.feed_forward": (partial(_position_wise_problem, key="model.feed_forward"), "block(x)"),
    "model.norm_type": (partial(_position_wise_problem, key="model.norm_type"), "norm(x)"),
    "model.attention": (_attention_problem, "attention(q, k, v, mask)"),
    "train.loss": (_loss_problem, "loss(logits, targets)"),
    "train.optimizer": (_optimizer_problem, "optimizer.step()"),
}
