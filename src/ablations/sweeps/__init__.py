"""From sweep files to finished runs."""
