"""The layer types: ways for the positions of a sentence to exchange information (section 4)."""
