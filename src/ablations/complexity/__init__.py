"""Probes for Table 1, run on the layers that train."""
