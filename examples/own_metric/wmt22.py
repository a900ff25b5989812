"""COMET as a metric of your own. This recipe has not been run with COMET itself.

COMET pins versions of its libraries that conflict with this project's, so it gets an environment
of its own, in which this same file runs as a script. Copy it to where your results/ is, and run:

    python3 -m venv comet-env && comet-env/bin/pip install unbabel-comet
    ablations tables --metric wmt22:comet
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path


def comet(sources: list[str], translations: list[str], references: list[str]) -> list[float]:
    """Return COMET's score of each translation."""
    triples = zip(sources, translations, references, strict=True)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "exchange.json")
        path.write_text(json.dumps([{"src": s, "mt": t, "ref": r} for s, t, r in triples]))
        subprocess.run(["comet-env/bin/python", __file__, path], stdout=2, check=True)
        return list(json.loads(path.read_text()))


if __name__ == "__main__":
    import comet as library

    exchange = Path(sys.argv[1])
    model = library.load_from_checkpoint(library.download_model("Unbabel/wmt22-comet-da"))
    found = model.predict(json.loads(exchange.read_text()), batch_size=16, gpus=0)  # or 1
    exchange.write_text(json.dumps(found.scores))
