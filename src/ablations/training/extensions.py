"""A user's Lightning callbacks and loggers, on their way to the processes of a run.

Lightning is imported only where there are some, so that a coordinator does not wait for it.
"""

import inspect
import pickle
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import cloudpickle

from ablations.config import plugins
from ablations.errors import UserError, require, suggest
from ablations.store.jobs import Job

_LOGGER_NAMES = ("csv", "tensorboard")


def pack(callbacks: Any, loggers: Any) -> bytes:
    """Check and pickle them. Each is None, one object or a list, and a logger may be a name."""
    callbacks, loggers = _as_list(callbacks), _as_list(loggers)
    if not callbacks and not loggers:
        return b""
    for callback in callbacks:
        _check_callback(callback)
    for logger in loggers:
        _check_logger(logger)
    # The run's process may be unable to import a user's own module, so its classes go by value.
    modules = {sys.modules.get(type(each).__module__) for each in (*callbacks, *loggers)}
    own = [m for m in modules if m and "-packages" not in getattr(m, "__file__", "-packages")]
    try:
        for module in own:
            cloudpickle.register_pickle_by_value(module)
        objects = cloudpickle.dumps((callbacks, loggers))
    except Exception as error:
        raise UserError(
            f"callbacks and loggers are pickled for each run's process, which failed ({error}); "
            "open files and connections in their `setup`, not in their constructor"
        ) from None
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)
    return pickle.dumps(([str(Path(entry).absolute()) for entry in sys.path], objects))


def load(job: Job) -> tuple[list[Any], list[Any]]:
    """Return fresh copies of the callbacks and loggers that the job was begun with."""
    if not job.extensions.exists():
        return [], []
    search_path, objects = pickle.loads(job.extensions.read_bytes())
    sys.path += [entry for entry in search_path if entry not in sys.path]
    callbacks, loggers = pickle.loads(objects)
    return callbacks, [_build(each, job) if isinstance(each, str) else each for each in loggers]


def _as_list(given: Any) -> list[Any]:
    if given is None or isinstance(given, bool):
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _check_callback(callback: Any) -> None:
    from pytorch_lightning import Callback

    if not isinstance(callback, Callback):
        raise UserError(f"callbacks: {callback!r} is no instance of pytorch_lightning.Callback")


def _check_logger(logger: Any) -> None:
    if isinstance(logger, str) and ":" not in logger:
        if logger not in _LOGGER_NAMES:
            advice = suggest(logger, [*_LOGGER_NAMES, "module:Class"])
            raise UserError(f'unknown logger "{logger}"; {advice}')
        if logger == "tensorboard":
            require("tensorboard", "tensorboard", "--logger tensorboard")
        return
    from pytorch_lightning.loggers import Logger

    if isinstance(logger, str):
        kind = plugins.load_subclass(logger, "--logger", Logger)
        try:
            inspect.signature(kind).bind(**_folder_argument(kind, Path()))
        except TypeError as error:
            problem = f"it is built with `save_dir` at most ({error}); give the rest defaults"
            raise plugins.refusal(logger, problem, "--logger") from None
    elif not isinstance(logger, Logger):
        raise UserError(f"logger: {logger!r} is no instance of pytorch_lightning.loggers.Logger")


def _build(name: str, job: Job) -> Any:
    from pytorch_lightning.loggers import CSVLogger, Logger, TensorBoardLogger

    if name == "csv":
        return CSVLogger(job.folder, name)
    if name == "tensorboard":  # it names a curve after its folder
        return TensorBoardLogger(job.folder, name, job.file_name, default_hp_metric=False)
    kind = plugins.load_subclass(name, "--logger", Logger)
    return kind(**_folder_argument(kind, job.folder))


def _folder_argument(kind: type, folder: Path) -> dict[str, str]:
    return {"save_dir": str(folder)} if "save_dir" in inspect.signature(kind).parameters else {}
