"""The sentences of a test set as WMT and IWSLT publish it: `<seg>` elements among other tags."""

import re
from collections.abc import Iterable

_START = re.compile(r"\s*<(\?xml|mteval|srcset|refset|tstset)\b", re.IGNORECASE)


def begins(first_line: str) -> bool:
    return bool(_START.match(first_line))


def segments(lines: Iterable[str]) -> list[str]:
    """Read the segments as sacreBLEU does. The files are not valid XML, and entities stay."""
    parts = re.split(r"(?i)<seg\b[^<>]*>", "\n".join(lines))[1:]
    return [" ".join(re.split(r"(?i)</seg>", part)[0].split()) for part in parts]
