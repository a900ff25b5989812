"""What a user without an account can do with the runs that W&B logged to disk."""

import shlex
from contextlib import suppress
from pathlib import Path

_RUNS = "offline-run-*"


def advice(runs: Path) -> str | None:
    """Say how to browse and upload a study's offline runs, unless all are synced."""
    together = runs / "wandb"
    apart = sorted(runs.glob(f"*/wandb/{_RUNS}"))
    linked = _link(apart, together)
    if all(any(folder.glob("*.synced")) for folder in (*apart, *_real(together))):
        return None
    patterns = [f"{shlex.quote(str(together))}/{_RUNS}"] if any(together.glob(_RUNS)) else []
    if not linked:
        patterns.append(f"{shlex.quote(str(runs))}/*/wandb/{_RUNS}")
    browsable = together if linked else apart[0].parent
    return (
        "W&B logged offline.\n"
        f"  To browse the runs: wandb leet {shlex.quote(str(browsable))}\n"
        f"  To upload them:     wandb login && wandb sync {' '.join(patterns)}"
    )


def _real(together: Path) -> list[Path]:
    return [folder for folder in together.glob(_RUNS) if not folder.is_symlink()]


def _link(folders: list[Path], together: Path) -> bool:
    """Link the runs into one folder for `wandb leet`. Return False if links cannot be made."""
    with suppress(OSError):
        for link in together.glob(_RUNS):
            if not link.exists():
                link.unlink()
        for folder in folders:
            together.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                (together / folder.name).symlink_to(Path("..", *folder.parts[-3:]))
        return True
    return not folders
