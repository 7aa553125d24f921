"""Format tables as CSV, text, Markdown or LaTeX, escaping every cell."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

# In decimal-comma locales, a spreadsheet starts a new cell at a semicolon, even inside quotes.
_FORMULA_START = re.compile(r'(^|[;\t\r\n])(?=[\s"]*[=+\-@])')
_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # or a preceding \\ consumes them
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "\N{EN DASH}": "--",
    "\N{MINUS SIGN}": "$-$",
    "\N{EM DASH}": "---",
    "\N{DEGREE SIGN}": r"\textdegree{}",
}
# A Latin letter with an accent that pdfLaTeX's default font encoding has, after decomposition.
_PDFLATEX_LETTER = re.compile("[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]|[ßæÆøØłŁ]")
_LATEX_ROWS_PER_PAGE = 48
_AGENT_HEADERS = ("Agent", "Against")


@dataclass(frozen=True)
class DisplayTable:
    """A captioned table of formatted cells, and the numbers from which they were formatted."""

    name: str  # a file stem, and the LaTeX label after "tab:"
    caption: str
    rows: list[list[str]]  # the first is the header
    text_column_count: int  # the leading columns, which are left-aligned
    data: pd.DataFrame
    agent_titles: Mapping[str, str]  # replace the agents' labels in LaTeX

    def format_csv(self) -> str:
        return format_csv(self.data)

    def format_latex(self) -> str:
        """Return the table as a float, or as one float per page if it is long."""
        header, *body = self.rows
        rows = [
            [
                self.agent_titles.get(cell, cell) if name in _AGENT_HEADERS else cell
                for name, cell in zip(header, row)
            ]
            for row in body
        ]
        pages = itertools.batched(rows, _LATEX_ROWS_PER_PAGE, strict=False)
        floats = [self._format_latex_float(page, index) for index, page in enumerate(pages)]
        return "% Needs \\usepackage{booktabs,graphicx}.\n" + "\\clearpage\n".join(floats)

    def _format_latex_float(self, rows: Sequence[Sequence[str]], page_index: int) -> str:
        header, *body = (
            " & ".join(map(escape_latex, row)) + r" \\" for row in (self.rows[0], *rows)
        )
        alignments = ("l" * self.text_column_count).ljust(len(self.rows[0]), "r")
        caption = self.caption + " Continued." * bool(page_index)
        label = self.name + f"-{page_index + 1}" * bool(page_index)
        lines = [
            r"\begin{table*}",
            r"\centering\footnotesize",
            rf"\caption{{{escape_latex(caption)}}}",
            rf"\label{{tab:{label}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignments}}}",
            *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table*}",
        ]
        return "\n".join(lines) + "\n"


def write_csv(table: pd.DataFrame, path: Path) -> None:
    path.write_text(format_csv(table), "utf-8", newline="")


def format_csv(table: pd.DataFrame) -> str:
    """Return `table` as CSV. Text that a spreadsheet would evaluate gets an apostrophe."""
    table = table.rename(columns=_escape_formula)
    escape_cached = functools.lru_cache(maxsize=None, typed=True)(_escape_formula)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        table[name] = table[name].map(escape_cached)
    return table.to_csv(index=False, float_format="%.6g")


def replace_unprintable(text: str) -> str:
    """Return `text` with line breaks and control characters replaced by spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def format_text_table(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as aligned columns for a terminal."""
    rows = [list(map(replace_unprintable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", replace_unprintable(text))


def format_markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as Markdown, with the first row as the header."""
    header, *body = (f"| {' | '.join(map(escape_markdown, row))} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body]) + "\n"


def escape_latex(text: str) -> str:
    return "".join(map(_escape_latex_character, unicodedata.normalize("NFC", text)))


@functools.cache
def _escape_latex_character(character: str) -> str:
    character = replace_unprintable(character)
    if character in _LATEX_ESCAPES or character.isascii():
        return _LATEX_ESCAPES.get(character, character)
    if ord(character) < 0x180 and _PDFLATEX_LETTER.fullmatch(
        unicodedata.normalize("NFD", character)
    ):
        return character
    # XeLaTeX and LuaLaTeX define \Umathcode. pdfLaTeX would fail on the character.
    return rf"\ifdefined\Umathcode {character}\else(U+{ord(character):04X})\fi{{}}"


def _escape_formula(cell: object) -> object:
    return _FORMULA_START.sub(r"\1'", cell) if isinstance(cell, str) else cell
