"""The Transformer, its loss and its beam search, in plain torch."""
