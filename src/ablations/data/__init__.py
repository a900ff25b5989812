"""Corpora, subwords and batches."""
