"""torch's process-wide switches, the same wherever a model is trained, used or timed."""

import torch


def set_numerics(threads: int) -> None:
    torch.set_flush_denormal(True)  # before any thread starts, as threads inherit it
    torch.set_num_threads(threads)
    # cuDNN's attention plans anew for every shape, and nearly every batch has its own.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Or the recurrences alone would multiply in TF32 where fp32 is asked for.
    torch.backends.cudnn.allow_tf32 = False
