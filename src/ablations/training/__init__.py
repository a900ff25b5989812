"""One config in, one record out."""
