"""Preparing a synthetic corpus of WMT14's size, with the `paper` config, by the real command."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.measuring import judge, show

PAIRS = 4_500_000
WORDS = {"en": (1_300_000, 24.0, 0), "de": (2_500_000, 22.5, 1)}
"""Each language has its distinct words, words a sentence, and extra syllables a word."""
_CHUNK = 50_000

# All that a run does between its start and its first step, the imports too.
_FIRST_BATCH = """
import os, torch
import ablations.training.run
from ablations import TranslationDataModule, load_config

next(iter(TranslationDataModule(load_config("corpus.yaml")).train_dataloader()))
os._exit(0)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_gb: float
    output: str


def prepare_large(rounds: int, pairs: int = PAIRS) -> None:
    """Each size is prepared once, as that takes minutes; `rounds` repeats the later run."""
    with tempfile.TemporaryDirectory() as name:
        whole, tenth = Path(name, "whole"), Path(name, "tenth")
        generate(tenth, pairs // 10)
        generate(whole, pairs)
        command = ["-m", "ablations", "data", "--config=corpus.yaml", "--json"]
        small, large = _measure(tenth, command), _measure(whole, command)
        later = [_measure(whole, ["-c", _FIRST_BATCH]).seconds for _ in range(rounds)]
        text_gb = sum(path.stat().st_size for path in whole.glob("train.*")) / 1e9
    label, train = f"{pairs:,} synthetic pairs", json.loads(large.output)["train"]
    means = f"{train['source']['mean']} and {train['target']['mean']} pieces a sentence"
    show(label, f"{text_gb:.2f} GB of text; {means}")
    judge(f"{label}, prepared in", large.seconds / 60, " min", most=15)
    show(f"{label}, CPU time", f"{large.cpu_seconds / 60:.2f} min")
    judge(f"{label}, peak memory of all processes", large.peak_gb, " GB", most=3)
    judge(f"{label}, a later run's first batch", statistics.median(later), " s", most=15)
    share = small.seconds / large.seconds
    show("a tenth of the pairs, prepared in", f"{small.seconds:.0f} s, {share:.2f} of the time")


def generate(folder: Path, pairs: int) -> None:
    """Write made-up words with Zipf's frequencies, in sentences of log-normal length."""
    folder.mkdir()
    (folder / "corpus.yaml").write_text("extends: paper\ndata.train: [train.en, train.de]\n")
    random, spread = np.random.default_rng(0), 0.55
    scales = random.lognormal(-(spread**2) / 2, spread, pairs)
    for language, (size, mean, extra) in WORDS.items():
        words = _words(size, extra, random)
        lengths = (mean * scales * random.lognormal(0, 0.1, pairs)).round().clip(1).astype(int)
        with (folder / f"train.{language}").open("wb") as file:
            for chunk in np.split(lengths, range(_CHUNK, pairs, _CHUNK)):
                # Frequency falls as rank^-1.2 beyond the first few, which gives a long tail.
                floor = (size / 5 + 1) ** -0.2
                ranks = 5 * (random.uniform(floor, 1, chunk.sum()) ** -5 - 1)
                letters = words[ranks.astype(int).clip(max=size - 1)]
                letters[chunk.cumsum() - 1, -1] = ord("\n")
                file.write(letters.tobytes().translate(None, b"\0"))


def _words(size: int, extra: int, random: np.random.Generator) -> np.ndarray:
    """Return (size, bytes): a word, zeros, and a space. Rarer words have more syllables."""
    syllables = [f"{a}{b}{c}" for a in "bdfghklmnprstvwz" for b in "aeiou" for c in ["", *"nrst"]]
    table = np.array(syllables, "S3").view(np.uint8).reshape(-1, 3)
    most = 5 + extra
    letters = table[(len(table) * random.random((size, most)) ** 2).astype(int)]
    counts = 1 + np.log10(np.arange(size) + 1) / 2 + random.random(size) * (0.5 + extra / 2)
    letters[np.arange(most) >= counts.astype(int)[:, None]] = 0
    return np.hstack([letters.reshape(size, -1), np.full((size, 1), ord(" "), np.uint8)])


def _measure(folder: Path, arguments: list[str]) -> Cost:
    environment = os.environ | {"ABLATIONS_CACHE": str(folder / "cache")}
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        child = subprocess.Popen(
            [sys.executable, *arguments], cwd=folder, env=environment, stdout=output
        )
        process = psutil.Process(child.pid)
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.05)
        seconds, usage = time.perf_counter() - start, ended[2]
        child.returncode = os.waitstatus_to_exitcode(ended[1])
        if child.returncode:
            raise subprocess.CalledProcessError(child.returncode, child.args)
        output.seek(0)
        # Sampling can miss a brief peak, which the system's own count for the process does not.
        peak = max(peak, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
        return Cost(seconds, usage.ru_utime + usage.ru_stime, peak / 1e9, output.read())
