"""The one table printer. Its text is plain and never wrapped, ready to be pasted or grepped."""

import unicodedata
from collections.abc import Container, Iterable, Sequence

from tuner.errors import printable


def format_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], right_aligned: Container[str] = ()
) -> str:
    """A line for the header and one for each row. `right_aligned` names columns by heading."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]

    def padded(heading: str, cell: str, width: int) -> str:
        padding = " " * (width - _width(cell))
        return padding + cell if heading in right_aligned else cell + padding

    return "\n".join("  ".join(map(padded, header, line, widths)).rstrip() for line in lines)


def _width(text: str) -> int:
    """In a terminal's columns: an accent takes none, and a Chinese character two."""
    if text.isascii():
        return len(text)
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(c) in ("W", "F") else 1 for c in spacing)
