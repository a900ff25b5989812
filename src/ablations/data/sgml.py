"""The sentences of a test set as WMT and IWSLT publish it: `<seg>` elements among other tags."""

import re
from collections.abc import Iterable

_START = re.compile(r"\s*<(\?xml|mteval|srcset|refset|tstset)\b", re.IGNORECASE)


def begins(first_line: str) -> bool:
    return bool(_START.match(first_line))


def segments(lines: Iterable[str]) -> list[str]:
    """As sacreBLEU reads them. The files are not well-formed XML, and entities stay as they are."""
    parts = re.split(r"(?i)<seg\b[^<>]*>", "\n".join(lines))[1:]
    return [" ".join(re.split(r"(?i)</seg>", part)[0].split()) for part in parts]
