"""What every layer type looks like from outside. Activations are (tokens, d_model)."""

from collections.abc import Callable

from torch import Tensor, nn

from ablations.model.packing import Layout


def projection(inputs: int, *outputs: int, gain: float = 1.0) -> nn.Linear:
    """One or more Xavier-uniform projections in one matrix; none affects another's scale."""
    linear = nn.Linear(inputs, sum(outputs))
    for matrix in linear.weight.detach().split(list(outputs)):
        nn.init.xavier_uniform_(matrix, gain)
    nn.init.zeros_(linear.bias)
    return linear


class Mixer(nn.Module):
    """A layer's first sub-layer. `project` and `out` treat each position alone; `mix` does not.

    `mix` is what Table 1 counts. It takes what `project` gives, and then the layout.
    """

    mix: Callable[..., Tensor]
    out: nn.Module
    fused = True
    """If False, `mix` uses no fused kernel and no shortcut, so that its work can be counted."""

    def project(self, x: Tensor, position: Tensor) -> tuple[Tensor, ...]:
        return (x,)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        return self.out(self.mix(*self.project(x, layout.position), layout))
