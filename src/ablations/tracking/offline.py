"""What a user without an account can do with the runs that W&B logged to disk."""

import shlex
from contextlib import suppress
from pathlib import Path

_RUNS = "offline-run-*"


def advice(runs: Path) -> str | None:
    """Say how to browse and upload a study's offline runs, unless all are synced."""
    together = runs / "wandb"
    apart = sorted(runs.glob(f"*/wandb/{_RUNS}"))
    remove_dangling_links(runs)
    linked = all(link(runs, folder) for folder in apart)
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


def link(runs: Path, folder: Path) -> bool:
    """Link a run into the one folder for `wandb leet`. Return False if links cannot be made."""
    with suppress(OSError):
        (runs / "wandb").mkdir(exist_ok=True)
        with suppress(FileExistsError):
            (runs / "wandb" / folder.name).symlink_to(Path("..", *folder.parts[-3:]))
        return True
    return False


def remove_dangling_links(runs: Path) -> None:
    with suppress(OSError):
        for path in (runs / "wandb").glob(_RUNS):
            if not path.exists():
                path.unlink()


def _real(together: Path) -> list[Path]:
    return [folder for folder in together.glob(_RUNS) if not folder.is_symlink()]
