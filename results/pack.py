"""`python results/pack.py`: shrink the published records' arrays by two fifths, losing nothing.

A run stores them with Deflate, which is quick to read. Here they get LZMA, so that a clone stays
small. NumPy reads either.
"""

import zipfile
from pathlib import Path

from ablations.store.files import atomic_write


def pack(path: Path) -> None:
    with zipfile.ZipFile(path) as old:
        if all(member.compress_type == zipfile.ZIP_LZMA for member in old.infolist()):
            return
        members = [(member, old.read(member)) for member in old.infolist()]
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as new:
        for member, content in members:
            new.writestr(member, content, zipfile.ZIP_LZMA)


if __name__ == "__main__":
    for path in Path(__file__).parent.glob("reference*/records/*.npz"):
        pack(path)
