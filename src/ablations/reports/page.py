"""The report: one HTML file that needs no other, and no network."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from ablations.reports import judging, scored, statistics
from ablations.reports.provenance import base_settings, failures, provenance
from ablations.reports.results import Results
from ablations.reports.table import Table


class Picture(NamedTuple):
    png: Path
    caption: str

    @property
    def address(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png.read_bytes()).decode()}"


class Section(NamedTuple):
    name: str
    tables: Sequence[Table] = ()
    pictures: Sequence[Picture] = ()
    instead: str = ""
    """What to say if it has nothing. Without that, such a section is left out."""


def report(results: Results, sections: Sequence[Section], stamp: str) -> str:
    return _render(
        "report.html",
        results=results,
        sections=[each for each in sections if each.tables or each.pictures or each.instead],
        stamp=stamp,
        failures=failures(results),
        provenance=provenance(results),
        base=base_settings(results),
        judging=judging,
        scored=scored,
        statistics=statistics,
    )


def index(studies: Mapping[str, Mapping[str, str]]) -> str:
    """The dashboard's first page: for each study, its addresses by their names."""
    return _render("index.html", studies=studies)


def _render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ablations.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(template).render(values)
