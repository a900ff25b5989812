"""Config files, and the chain of files that they extend."""

from pathlib import Path

from ablations.config.changes import apply_changes, read_changes
from ablations.config.schema import Config
from ablations.config.yaml_files import find_yaml, place_of, read_mapping
from ablations.errors import UserError

MAX_CHAIN = 32


def read_config(name: str | Path) -> Config:
    return _read(find_yaml(name, "config"), ())


def _read(path: Path, children: tuple[Path, ...]) -> Config:
    content = read_mapping(path)
    base = Config()
    if content.get("extends") is not None:
        place = place_of(str(path), content, "extends")
        try:
            parent = find_yaml(str(content["extends"]), "config", near=path)
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
        if parent.resolve() in children:
            raise UserError(f'{place}: {parent} extends this file too; remove one "extends"')
        if len(children) >= MAX_CHAIN:
            raise UserError(f"{place}: over {MAX_CHAIN} configs extend each other; merge some")
        base = _read(parent, (*children, path.resolve()))
    changes = read_changes(content, str(path))
    return apply_changes(base, [change for change in changes if change.key != "extends"])
