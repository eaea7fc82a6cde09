"""Lay out lines and tables with `rich`: styled for a terminal, and plain for a pipe."""

import os
import shutil
from collections.abc import Iterable
from typing import Literal, NamedTuple

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from gpuwrap.console import printable

Line = list[Segment]

SHORT_ID = 8
"""How many characters of an id a narrow table shows. Every command takes so few."""

_NARROWEST = 40
_LONGEST_TEXT = 2000


class Column(NamedTuple):
    title: str
    justify: Literal["left", "right"] = "left"
    may_shrink: bool = False
    """Whether its cells may be cut short. The widest such column is cut first."""


def text(words: str, style: str = "") -> Text:
    """Use this for all text from outside, so that none acts as markup or as an escape sequence."""
    cut = words if len(words) <= _LONGEST_TEXT else words[:_LONGEST_TEXT] + "..."
    return Text(printable(cut), style)


class Screen:
    """The lines of one report, each laid out to the terminal's width as it is added."""

    def __init__(self) -> None:
        self.width = max(shutil.get_terminal_size().columns, _NARROWEST)
        self.lines: list[Line] = []
        # Left to itself, rich would keep bold and dim under NO_COLOR.
        colours = None if os.environ.get("NO_COLOR") else "auto"
        self.terminal = Console(width=self.width, color_system=colours)  # type: ignore[arg-type]
        self.unicode = self.terminal.is_terminal and self.terminal.encoding.startswith("utf")

    def layout(self, what: RenderableType, indent: int = 0) -> list[Line]:
        padded = Padding(what, (0, 0, 0, indent), expand=False)
        return self.terminal.render_lines(padded, self.terminal.options, pad=False)

    def say(self, words: str | Text, style: str = "", indent: int = 0) -> None:
        self.lines += self.layout(text(words, style) if isinstance(words, str) else words, indent)

    def unbroken(self, label: Text, words: str) -> None:
        """Add one line of any length, which the terminal itself wraps."""
        whole = Text.assemble(label, printable(words))
        self.lines.append(list(whole.render(self.terminal)))

    def beside(self, line: Line, words: Text, margin: int) -> None:
        """Add a table's row, and to the right of it a text that wraps at `margin`."""
        first, *rest = self.layout(words, margin)
        _, right = Segment.divide(first, [Segment.get_line_length(line), self.width])
        self.lines += [line + right, *rest]

    def gap(self) -> None:
        if self.lines and self.lines[-1]:
            self.lines.append([])

    def rows(self, columns: list[Column], rows: Iterable[list[Text]], spare: int = 0) -> list[Line]:
        """A heading and a line a row, without empty columns, `spare` characters short of full."""
        listed = [row + [Text()] * (len(columns) - len(row)) for row in rows]
        used = [at for at in range(len(columns)) if any(row[at] for row in listed)]
        widths = [max(len(columns[at].title), *(row[at].cell_len for row in listed)) for at in used]
        gap = 2 if sum(widths) + 2 * (len(used) - 1) <= self.width - spare else 1

        table = Table(box=None, padding=(0, gap, 0, 0), pad_edge=False, header_style="bold")
        for title, justify, may_shrink in (columns[at] for at in used):
            heading = Text(title, no_wrap=True, overflow="crop")
            table.add_column(heading, justify=justify, no_wrap=not may_shrink)
        for row in listed:
            for cell in row:
                cell.no_wrap = True
            table.add_row(*(row[at] for at in used))
        options = self.terminal.options.update(width=self.width - spare)
        return self.terminal.render_lines(table, options, pad=False)

    def table(self, columns: list[Column], rows: Iterable[list[Text]]) -> None:
        """Add a gap and a table, unless there are no rows."""
        if listed := list(rows):
            self.gap()
            self.lines += self.rows(columns, listed)

    def render(self) -> str:
        with self.terminal.capture() as capture:
            segments = (each for line in self.lines for each in (*line, Segment.line()))
            self.terminal.print(Segments(segments), end="", crop=False)
        output = capture.get() if self.unicode else capture.get().replace("…", "~")
        return "\n".join(line.rstrip() for line in output.splitlines()).rstrip()
