"""Tables for the terminal and for the docs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

# A table's cells, by column and then by line.
Columns = Mapping[str, Mapping[str, str]]


def table(head: Sequence[str], rows: Sequence[Sequence[str]], padded: bool = True) -> str:
    """Markdown. If it is `padded`, it also reads well in a terminal."""
    first, *rest = (max(3, *map(len, column)) * padded for column in zip(head, *rows, strict=True))
    rule = ["---".ljust(first, "-"), *("--:".rjust(width, "-") for width in rest)]
    lines = ([row[0].ljust(first), *map(str.rjust, row[1:], rest)] for row in (head, rule, *rows))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def of_columns(title: str, columns: Columns, order: Iterable[str], padded: bool = True) -> str:
    """Leaves out the columns and lines that are empty, and gives "" if all are."""
    names = [name for name in order if any(name in column for column in columns.values())]
    used = {head: column for head, column in columns.items() if column.keys() & names}
    lines = [[name, *(column.get(name, "") for column in used.values())] for name in names]
    return table([title, *used], lines, padded) if lines else ""


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def number(value: float) -> str:
    """With at least three digits, and no exponent if it is large."""
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")
