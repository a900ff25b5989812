"""The built-in synthetic corpus: English to German sentence pairs from a small grammar."""
