"""The text of a scored set. Results hold none, so it comes from `runs/` or the prepared corpus."""

from contextlib import suppress

from ablations.data.prepared import dev_set_of
from ablations.errors import UserError
from ablations.reports.scored import Run
from ablations.store.records import Study


def run_lines(study: Study, run: Run, split: str, suffix: str) -> list[str] | None:
    """A file in the run's folder: `hyp`, `ref` or `src`. None if absent or of another set."""
    with suppress(OSError, UnicodeError):
        text = (study.runs / run.record.id / f"{split}.{suffix}").read_bytes().decode()
        if len(lines := text.split("\n")[:-1]) == len(run.sentences["bleu"]):
            return lines
    return None


def sources_and_references(
    study: Study, run: Run, split: str
) -> tuple[list[str] | None, list[str] | None]:
    sources, references = (run_lines(study, run, split, suffix) for suffix in ("src", "ref"))
    data = run.record.config.data
    # WMT14 is at hand only where the run was made, and is too large to fetch for a few lines.
    if sources is None and split == "dev" and (references or data.corpus != "wmt14"):
        with suppress(UserError):
            held_out = dev_set_of(data)
            if len(held_out.references) == len(run.sentences["bleu"]):
                return held_out.source_lines, held_out.references
    return sources, references
