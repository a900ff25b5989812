"""A user's own layer type, which sees a padded batch.

It is an `nn.Module`, made as `Layer(config)` and called as `layer(x, mask)`. `x` and the result
are (batch, length, d_model); `mask` is (batch, length) and True at tokens; `x` is 0 at padding.
"""

import torch
from torch import Tensor, nn

from ablations.config import plugins
from ablations.config.schema import ModelConfig
from ablations.errors import UserError
from ablations.model.packing import Layout


class Plugin(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.reference = config.encoder_layer
        kind = plugins.load_subclass(self.reference, plugins.LAYER_SETTING, nn.Module)
        try:
            self.layer = kind(config.resolved())
        except Exception as error:
            raise _failure(self.reference, error) from error
        if any(map(nn.parameter.is_lazy, self.layer.parameters())):
            raise plugins.refusal(self.reference, "it has a lazy module; give that its sizes")

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        mask = layout.token_mask()
        padded = layout.pad(x).masked_fill(~mask[..., None], 0)
        out = self.layer(padded, mask)
        # The kernel that adds it to its input would read past the end of a smaller one.
        if not isinstance(out, Tensor) or out.shape != padded.shape:
            found = tuple(out.shape) if isinstance(out, Tensor) else f"a {type(out).__name__}"
            problem = f"given {tuple(padded.shape)}, it returned {found}; return one tensor like x"
            raise plugins.refusal(self.reference, problem)
        return layout.unpad(out).to(x.dtype)


def check_plugin(config: ModelConfig) -> None:
    """Try a user's own layer on a small batch, and raise `UserError` if it would spoil a run."""
    if not config.has_plugin:
        return
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            problem = _problem(Plugin(config), config.d_model)
    except UserError:
        raise
    except Exception as error:
        raise _failure(config.encoder_layer, error) from error
    if problem:
        raise plugins.refusal(config.encoder_layer, problem)


def _failure(reference: str, error: Exception) -> UserError:
    usage = "it is made as Layer(config) and called as layer(x, mask)"
    return plugins.refusal(reference, f"it raised {plugins.explain(error, reference)}; {usage}")


def _problem(plugin: Plugin, d_model: int) -> str | None:
    lengths = [5, 1, 12]
    x, layout = torch.randn(sum(lengths), d_model, requires_grad=True), Layout.of(lengths)
    out = plugin.train()(x, layout)
    if out.requires_grad:
        out.sum().backward()
    weights = {name: w for name, w in plugin.layer.named_parameters() if w.requires_grad}
    if idle := [name for name, weight in weights.items() if weight.grad is None]:
        return f'its parameter "{idle[0]}" gets no gradient; use it or remove it'
    gradients = [each.grad for each in (x, *weights.values()) if each.grad is not None]
    if not all(each.isfinite().all() for each in (out, *gradients)):
        return "its output or gradient is not finite; check for rows that are wholly masked"
    with torch.no_grad():
        together = plugin.eval()(x, layout)
        alone = torch.cat([plugin(rows, Layout.of([len(rows)])) for rows in x.split(lengths)])
    if not (together.isfinite().all() and alone.isfinite().all()):
        return "in eval mode, its output is not finite; check for rows that are wholly masked"
    if (together - alone).norm() > 1e-3 * alone.norm():
        return (
            "in eval mode, a sentence's output depends on its padding, its batch or chance; "
            "use the mask, which is True at tokens"
        )
    return None
