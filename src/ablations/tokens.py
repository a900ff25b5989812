"""The ids that every vocabulary reserves. A translation holds only ids from EOS upwards."""

PAD, UNK, BOS, EOS = range(4)

MAX_PIECES = 256
"""The longest training sentence, EOS included, and so the rows of a learned position table."""
