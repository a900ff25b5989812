"""Which parts of the Transformer matter, and how sure are we?

The names below are the whole public interface; the sub-packages may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ablations.errors import RunFailed, UserError

if TYPE_CHECKING:
    from ablations.api import (
        compare,
        load_config,
        load_model,
        load_results,
        sweep,
        table,
        table1,
        table3,
        train,
    )
    from ablations.stats.frames import judge
    from ablations.training.datamodule import TranslationDataModule
    from ablations.training.module import TranslationModule

__all__ = [
    "RunFailed",
    "TranslationDataModule",
    "TranslationModule",
    "UserError",
    "compare",
    "judge",
    "load_config",
    "load_model",
    "load_results",
    "sweep",
    "table",
    "table1",
    "table3",
    "train",
]

_MODULES = {
    "TranslationModule": "training.module",
    "TranslationDataModule": "training.datamodule",
    "judge": "stats.frames",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `ablations --help` waits for neither pandas nor torch."""
    if name.startswith("Translation"):  # these train in the caller's own process
        import_module("ablations.launch.openmp").limit_spinning()
    if name in __all__:
        return getattr(import_module(f"ablations.{_MODULES.get(name, 'api')}"), name)
    raise AttributeError(f"module 'ablations' has no attribute {name!r}")
