"""A table as booktabs LaTeX."""

import re
import unicodedata
from itertools import pairwise

from ablations.reports.table import Table

_ROWS_A_PAGE = 44
_LONGEST_LINE = 42
"""In characters. A longer cell of words is set as a paragraph."""

_SYMBOLS = {
    **{"±": "pm", "×": "times", "·": "cdot", "≈": "approx", "≤": "leq", "≥": "geq", "→": "to"},
    **{"Δ": "Delta", "α": "alpha", "ε": "epsilon", "ρ": "rho", "µ": "mu", "μ": "mu"},
    **{"√": "surd", "∞": "infty", "†": "dagger", "≠": "neq"},
}
_ESCAPES = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"$\\{name}$" for character, name in _SYMBOLS.items()}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "[": "{[}",
        "*": "{*}",
        '"': "''",
        "²": "$^2$",
        "³": "$^3$",
        "−": "$-$",
        "–": "--",
        "…": r"\dots{}",
    }
)
_PAPERS_SYMBOLS = {
    **{"N": "$N$", "h": "$h$", "d_k": "$d_k$", "d_v": "$d_v$"},
    **{"d_model": r"$d_\mathrm{model}$", "d_ff": r"$d_\mathrm{ff}$"},
    **{"P_drop": r"$P_\mathrm{drop}$", "ε_ls": r"$\epsilon_\mathrm{ls}$"},
}
_SAFE_LETTERS = set("ÀÁÂÃÄÅÆÇÈÉÊËÌÍÎÏÑÒÓÔÕÖØÙÚÛÜÝßàáâãäåæçèéêëìíîïñòóôõöøùúûüýÿČčŁłŒœŘřŠšŽž")

# Box 0 holds the tabular. Without graphicx it still compiles, at its natural width.
_SHRUNK_TO_FIT = (
    r"\ifdim\wd0>\linewidth\ifdefined\resizebox\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi"
    r"\usebox0"
)


def escape(text: str) -> str:
    text = re.sub(r'(?<!\S)"(?=\S)', "\0", " ".join(text.replace("\0", " ").split()))
    text = "".join(map(_character, unicodedata.normalize("NFC", text)))
    return re.sub(r"(?<![\w-])-(?=\d)", "$-$", text)


def _character(character: str) -> str:
    if character == "\0":
        return "``"
    if character in _ESCAPES:
        return _ESCAPES[character]
    if " " <= character <= "~" or character in _SAFE_LETTERS:
        return character
    code = f"(U+{ord(character):04X})"  # pdflatex stops at a letter that its fonts lack
    return rf"\ifdefined\Umathchar {character}\else{code}\fi{{}}" if character > "\x9f" else code


def to_latex(table: Table) -> str:
    """One float, or several if the rows would run off the page."""
    table = table.paged or table
    cuts = [*range(0, max(len(table.rows), 1), _ROWS_A_PAGE), len(table.rows)]
    floats = [_float(table, range(start, stop)) for start, stop in pairwise(cuts)]
    needs = r"% Needs \usepackage{booktabs}; with graphicx, a wide table shrinks to fit the page."
    return f"{needs}\n" + "\\clearpage\n".join(floats)


def _float(table: Table, rows: range) -> str:
    alignment = "".join("l" if name in table.words else "r" for name in table.header)
    lines = [
        r"\begin{table}",
        r"\addtocounter{table}{-1}" if rows.start else "",
        rf"\caption{{{escape(table.title)}{' (continued)' if rows.start else ''}.}}",
        r"\smallskip\centering\scriptsize\setlength{\tabcolsep}{3pt}",
        rf"\sbox0{{\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        " & ".join(_heading(name, name in table.words) for name in table.header) + r" \\",
        r"\midrule",
    ]
    for index in rows:
        if index > rows.start and table.starts_group(index):
            lines.append(r"\midrule")
        cells = list(map(_cell, table.rows[index]))
        if index > rows.start and table.groups and table.rows[index][0] == table.groups[index - 1]:
            cells[0] = ""  # a group is named once
        if span := table.spans.get(index):
            across = rf"\multicolumn{{{len(span)}}}{{c}}{{{cells[span.start]}}}"
            cells[span.start : span.stop] = [across]
        lines.append(" & ".join(cells) + r" \\")
    lines += [r"\bottomrule", r"\end{tabular}}", _SHRUNK_TO_FIT]
    if rows.stop == len(table.rows) and (notes := [*table.warnings, *table.notes]):
        lines += [r"\par\smallskip\raggedright", *(rf"{escape(note)}\par" for note in notes)]
    return "\n".join([*filter(None, lines), r"\end{table}"]) + "\n"


def _heading(name: str, left: bool) -> str:
    """In two lines, so that a heading does not widen a column of short numbers."""
    if name in _PAPERS_SYMBOLS:
        return _PAPERS_SYMBOLS[name]
    words = name.split()
    if len(words) < 2 or len(name) < 9:
        return escape(name)
    halves = ((" ".join(words[:cut]), " ".join(words[cut:])) for cut in range(1, len(words)))
    top, bottom = min(halves, key=lambda lines: max(map(len, lines)))
    return rf"\shortstack[{'l' if left else 'r'}]{{{escape(top)}\\{escape(bottom)}}}"


def _cell(text: str) -> str:
    if len(text) <= _LONGEST_LINE:
        return escape(text)
    return rf"\parbox[t]{{20em}}{{\raggedright {escape(text)}\strut}}"
