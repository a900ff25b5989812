"""The commands that get a study's inputs ready: `data` and `init`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument

from ablations.cli.options import Config, Json
from ablations.config.tokens import MAX_PIECES

if TYPE_CHECKING:
    from ablations.config.schema import DataConfig

app = typer.Typer()


@app.command("data")
def describe_data(
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE...]")] = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Prepare a corpus, and describe it.

    Shows the pairs that are kept and dropped, their lengths, and dev sentences that also occur in
    training.
    """
    from ablations.cli import output
    from ablations.config.changes import parse_overrides
    from ablations.data.summary import summarise
    from ablations.sweeps import requests

    data = requests.corpus(config, parse_overrides(overrides or []))
    summary = summarise(data)
    if json:
        output.show_json(summary)
        return
    splits = [split for split in ("train", "dev", "test") if split in summary]
    model = f" of the model {data.subwords}" if data.subwords else ""
    print(
        f"{summary['corpus']}, fingerprint {summary['fingerprint']}\n"
        f"{summary['vocab_size']:,} pieces{model}; BLEU's tokeniser is {summary['tokenizer']}\n"
    )
    print(*_training(summary["train"], data), sep="\n")
    output.console().print(_lengths(summary, splits, data))
    for split in splits[1:]:
        print(*_held_out(split, summary[split]), sep="\n")


@app.command()
def init(folder: Annotated[Path, Argument(help="Where to put them.")] = Path()) -> None:
    """Write editable copies of the shipped configs and sweeps. Files that exist are left alone."""
    from ablations.config.yaml_files import SHIPPED, SUFFIXES
    from ablations.store.files import write_text

    for original in sorted([*SHIPPED.glob("configs/*.yaml"), *SHIPPED.glob("sweeps/*.yaml")]):
        copy, text = folder / original.relative_to(SHIPPED), original.read_text(encoding="utf-8")
        # A new a.yaml would be found before the user's a.yml.
        names = (copy.with_suffix(suffix) for suffix in SUFFIXES)
        if own := next((name for name in names if name.exists() or name.is_symlink()), None):
            is_same = own.is_file() and own.read_bytes() == text.encode()
            print(f"{own}: {'already there' if is_same else 'differs, and is left alone'}")
        else:
            write_text(copy, text)
            print(f"{copy}: written")


def _training(train: dict[str, Any], data: "DataConfig") -> list[str]:
    reasons = {
        "held_out": "held out for dev, or sharing a source with it",
        "empty_side": "empty side",
        "too_long": f"too long (data.max_length is {data.max_length})",
        "length_ratio": f"length ratio (data.max_ratio is {data.max_ratio or 'not set'})",
        "train_fraction": f"beyond data.train_fraction ({data.train_fraction:g})",
    }
    dropped = train["dropped"]
    shown = [key for key in reasons if dropped[key] or key not in ("held_out", "train_fraction")]
    kept = train["read"] - sum(dropped.values())
    long = f"line(s) of over {MAX_PIECES} pieces, whose ends learned positions cannot tell apart"
    return [
        f"train: {train['read']:,} pairs read, {kept:,} kept, {train['read'] - kept:,} dropped",
        *(f"{dropped[key]:>11,}  {reasons[key]}" for key in shown),
        f"  first {data.source}: {_quoted(train['first'][0])}",
        f"  first {data.target}: {_quoted(train['first'][1])}",
        *([f"train: {train['beyond_positions']:,} {long}"] if train["beyond_positions"] else []),
    ]


def _lengths(summary: dict[str, Any], splits: Sequence[str], data: "DataConfig") -> Any:
    import rich.box
    import rich.table

    grid = rich.table.Table("set", "side", box=rich.box.SIMPLE_HEAD, pad_edge=False)
    for name in ("pairs", "pieces", "mean", "median", "95%", "longest"):
        grid.add_column(name, justify="right")
    for split in splits:
        for side, language in (("source", data.source), ("target", data.target)):
            numbers = summary[split]["pairs"], *summary[split][side].values()
            grid.add_row(split, language, *(f"{number:,}" for number in numbers))
    return grid


def _held_out(split: str, facts: dict[str, Any]) -> list[str]:
    remarks = {
        "blank": "blank source(s), which get a blank translation",
        "beyond_positions": f"pair(s) of over {MAX_PIECES} pieces, which are translated whole",
        "unknown_pieces": "piece(s) that the vocabulary lacks",
    }
    sets = ", ".join(f"{name} {size:,}" for name, size in facts["sets"].items())
    return [
        *([f"{split}: {sets}"] if sets else []),
        *([f"{split}: {facts['references']} references"] if facts["references"] > 1 else []),
        f"{split}: {facts['in_train']:,} of {facts['read']:,} sources also occur in training",
        *(f"  {_quoted(line)}" for line in facts["in_train_examples"]),
        *(f"{split}: {facts[key]:,} {remark}" for key, remark in remarks.items() if facts[key]),
    ]


def _quoted(line: str) -> str:
    """Return the line short, and with no control characters for the terminal to obey."""
    return repr(line if len(line) <= 80 else f"{line[:77]}...")
