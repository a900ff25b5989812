"""Everything that talks to Weights & Biases."""

import os

# Or W&B's client sends crash reports, even when offline. Its child processes inherit this.
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
