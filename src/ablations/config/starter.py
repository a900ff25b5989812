"""Editable copies of the shipped configs and sweeps."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from ablations.config.yaml_files import SHIPPED, SUFFIXES
from ablations.files import write_text


def copy_shipped(folder: Path) -> Iterator[tuple[Path, Literal["written", "same", "kept"]]]:
    """Each file, and what became of it. One that exists is never touched."""
    for original in sorted([*SHIPPED.glob("configs/*.yaml"), *SHIPPED.glob("sweeps/*.yaml")]):
        copy, text = folder / original.relative_to(SHIPPED), original.read_text(encoding="utf-8")
        # A new a.yaml would be found before the user's a.yml.
        names = (copy.with_suffix(suffix) for suffix in SUFFIXES)
        if own := next((name for name in names if name.exists() or name.is_symlink()), None):
            yield own, "same" if own.is_file() and own.read_bytes() == text.encode() else "kept"
        else:
            write_text(copy, text)
            yield copy, "written"
