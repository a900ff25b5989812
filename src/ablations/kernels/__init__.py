"""Optional C kernels for the CPU. Each has a torch twin in `model`, which tests hold it to."""
