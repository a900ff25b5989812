"""The ids that every vocabulary reserves. A translation holds only ids from EOS upwards."""

PAD, UNK, BOS, EOS = range(4)

MAX_PIECES = 256
"""This is the default of `data.max_length`, with EOS, and the rows of a learned position table."""
