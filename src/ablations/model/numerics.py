"""The number types that the model computes in, and torch's process-wide switches for them."""

import torch
from torch import Tensor


def set_numerics(threads: int) -> None:
    """Set torch up in the same way wherever a model is trained, used or timed."""
    torch.set_flush_denormal(True)  # before any thread starts, as threads inherit it
    torch.set_num_threads(threads)
    # cuDNN's attention plans anew for every shape, and nearly every batch has its own.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Otherwise the recurrences alone would multiply in TF32 where fp32 is asked for.
    torch.backends.cudnn.allow_tf32 = False


def to_matmul_dtype(x: Tensor) -> Tensor:
    """Cast to the type that autocast multiplies in, so that several projections share one cast."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def at_least_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
