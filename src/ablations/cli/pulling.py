"""`ablations pull`."""

from ablations.cli import output
from ablations.errors import UserError
from ablations.store.records import Study
from ablations.tracking import remote, service


def pull(project: str | None, only: str | None) -> None:
    project = project or service.project()
    new = remote.pull(project, only)
    if not new:
        wanted = f'the study "{only}"' if only else "any study"
        raise UserError(f'the W&B project "{project}" has no run of {wanted}; name another')
    for name, count in new.items():
        print(f'Study "{name}": {count} new record(s).')
        if Study(name).exists():
            output.show_table(Study(name), searches=True)
