"""Works out from a text table's first lines how it is written: separator, decimal mark, title and header."""

import csv
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

WHITESPACE = " "
SEPARATORS = ("\t", ";", ",", "|", WHITESPACE)  # the earlier wins a tie
OTHER_MARK = {".": ",", ",": "."}
BOOLEANS = {"true": 1.0, "false": 0.0}
MISSING = {"na", "n/a", "#n/a", "null", "none", "?", "-", "."}
YEARS = range(1900, 2100)
# Numbers with their thousands set apart, for each decimal mark: 1,234.5 and 1.234,5 or 1 234,5.
GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other}\s]\d{{3}})+([{mark}]\d*)?") for mark, other in OTHER_MARK.items()
}


class NoNumbers(ValueError):
    """A text file that may still be a table of words."""


class Line(NamedTuple):
    number: int
    text: str


@dataclass(frozen=True)
class Layout:
    separator: str
    width: int
    decimal: str | None  # None when nothing shows it; then a point, and no thousands marks, are accepted
    names: tuple[str, ...] | None
    first_line: int  # where the data start


def split(text: str, separator: str) -> list[str]:
    if '"' not in text:
        return text.split() if separator == WHITESPACE else [cell.strip() for cell in text.split(separator)]
    if separator == WHITESPACE:
        text = text.replace("\t", " ").strip()
    try:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True))]
    except csv.Error:  # the quotes do not fit this separator
        return [text]


def filled_width(cells: Sequence[str]) -> int:
    """The number of cells, not counting empty ones at the end."""
    return next((count for count in range(len(cells), 0, -1) if cells[count - 1]), 0)


def to_number(cell: str, decimal: str | None) -> float | None:
    if decimal and GROUPED[decimal].fullmatch(cell):
        cell = re.sub(rf"[{OTHER_MARK[decimal]}\s]", "", cell)
    if "_" in cell or (decimal == "," and "." in cell):  # Python would accept both
        return None
    try:
        return float(cell.replace(decimal or ".", "."))
    except ValueError:
        return BOOLEANS.get(cell.lower())


def find_layout(
    head: Sequence[Line], comment: str, header: bool | None, decimal: str | None, like: Mapping[str, Any]
) -> Layout:
    """`head` is the file's first lines without blank ones and comments; `comment` is the last one above them."""
    with_digits = [line for line in head if re.search(r"\d", line.text)] or head
    typical = with_digits[len(with_digits) // 2 :][-10:]  # well below any title
    separator = _find_separator([line.text for line in typical], decimal)
    rows = [split(line.text, separator) for line in head]
    samples = [split(line.text, separator) for line in typical]
    usual_length = Counter(map(len, reversed(samples))).most_common(1)[0][0] if samples else 0
    width = max((filled_width(row) for row in rows if len(row) == usual_length), default=0)
    numeric = {column for row in samples for column, cell in enumerate(row[:width]) if _is_number(cell)}
    numeric = {column for column in numeric if _mostly_numbers([row[column] for row in samples if len(row) > column])}

    start = next((index for index, row in enumerate(rows) if _is_data(row, numeric, width)), None)
    if start is None:
        raise NoNumbers("it holds no rows of numbers.")
    # A full row with even one number among its words may be data with bad cells.
    while start and filled_width(rows[start - 1]) == width and _count_cells(rows[start - 1], numeric)[0]:
        start -= 1
    first = rows[start][:width]

    names = None
    if header is not False:
        names = _names_above(head[: start + 1], rows[: start + 1], separator, width, numeric)
    if names is None and header is None:
        header = first == like.get("names") or _first_row_is_header(head[start], rows[start:], numeric, like)
    if names is None and header:
        names, start = first + [""] * (width - len(first)), start + 1
        if start == len(rows):
            raise ValueError("it holds no rows of numbers below its header.")
    commented = split(comment, separator)  # as numpy.savetxt writes a header
    if names is None and header is not True and len(commented) == width and not any(map(_is_number, commented)):
        names = commented if comment else None
    decimal = decimal or _find_decimal(head[start:], rows[start:], separator, like.get("decimal"))
    return Layout(separator, width, decimal, tuple(names) if names else None, head[start].number)


def _is_number(cell: str) -> bool:
    return to_number(cell, None) is not None or (
        not cell.endswith(",") and any(to_number(cell, mark) is not None for mark in OTHER_MARK)
    )


def _is_word(cell: str) -> bool:
    return bool(cell) and cell.lower() not in MISSING and not _is_number(cell)


def _mostly_numbers(cells: Sequence[str]) -> bool:
    return 2 * sum(map(_is_word, cells)) <= len(cells)


def _count_cells(row: Sequence[str], columns: set[int]) -> tuple[int, int]:
    """How many numbers and how many words the row has in these columns."""
    cells = [cell for column, cell in enumerate(row) if column in columns]
    return sum(map(_is_number, cells)), sum(map(_is_word, cells))


def _is_data(row: Sequence[str], numeric: set[int], width: int) -> bool:
    fits = filled_width(row) <= width <= len(row)
    numbers, words = _count_cells(row, numeric if fits else set(range(len(row))))
    only_gaps = fits and not words and any(row[column] for column in numeric)
    return numbers > words or only_gaps


def _find_separator(texts: Sequence[str], decimal: str | None) -> str:
    """The separator that splits the lines, and leaves no words; failing that, an even table with the most numbers."""

    def faults(separator: str) -> tuple[int, ...]:
        rows = [split(text, separator) for text in texts]
        cells = [cell for row in rows for cell in row[:50]]
        splits = 2 * sum(filled_width(row) > 1 for row in rows) >= len(rows)
        numbers, words = sum(map(_is_number, cells)), sum(map(_is_word, cells))
        is_uneven = 2 * max(Counter(map(len, rows)).values()) <= len(rows) + 1 < 2 * len(rows)
        return (not numbers, not splits, *((1, is_uneven, -numbers, words) if words else (0,)))

    quoted = any('"' in text for text in texts)
    return min((separator for separator in SEPARATORS if separator != decimal or quoted), key=faults)


def _names_above(
    lines: Sequence[Line], rows: Sequence[list[str]], separator: str, width: int, numeric: set[int]
) -> list[str] | None:
    """The column names among the rows of words that precede the first row of data, which is the last of `rows`."""
    *above, first = rows
    # Among spaces, an upper row with the right number of words is more likely a title than the names.
    two_rows = len(above) > 1 and lines[-3].number + 1 == lines[-2].number and separator != WHITESPACE
    full = [row[:width] for row in above[-2 if two_rows else -1 :] if filled_width(row) == width]
    if full:  # of names and a row of units or groups, the names are the more varied
        return max(full, key=lambda row: len(set(row) - {""}))
    if not above or lines[-2].number + 1 != lines[-1].number:
        return None
    last = above[-1]
    if len(last) == width - 1 > 1 and (0 not in numeric or first[0] == "1" and '"' in lines[-1].text):
        return ["", *last]  # R writes no name for its column of row names
    if separator != WHITESPACE and filled_width(last) > 1:
        raise ValueError(
            f"line {lines[-2].number} has {filled_width(last)} names, but the rows below have {width} cells. "
            "Correct it, or skip it with --header no."
        )
    return None


def _first_row_is_header(line: Line, rows: Sequence[list[str]], numeric: set[int], like: Mapping[str, Any]) -> bool:
    """Whether a first row with numbers in it names the columns, as pandas' 0,1,2,... does. Asks when in doubt."""
    first = rows[0]
    words = [(column, cell) for column, cell in enumerate(first) if column in numeric and _is_word(cell)]
    counted = _counting_run(first)
    if counted and (counted[0] == 0 or counted[0] in YEARS or len(counted) >= 5):
        below = [cell for row in rows[1:] for cell, name in zip(row, first, strict=False) if name.isdecimal()]
        greatest = max((to_number(cell, None) or to_number(cell, ",") or 0 for cell in below), default=counted[-1])
        if len(rows) > 1 and (
            not any(cell.lstrip("-").isdecimal() for cell in below)
            or (len(counted) >= 3 and (greatest < counted[-1] or first[0] == ""))
            or (len(counted) >= 10 and not _counting_run(rows[1]))
        ):
            return True
        if "names" in like and not like["names"]:
            return False
        raise ValueError(
            f"line {line.number} counts from {counted[0]} to {counted[-1]}, which may be column names or data. "
            "Say which with --header yes or --header no."
        )
    if words:
        raise ValueError(
            f"line {line.number}, column {words[0][0]} holds {words[0][1]!r} in a row that also has numbers. "
            "If that row names the columns, pass --header yes; otherwise correct the cell."
        )
    return False


def _counting_run(row: Sequence[str]) -> list[int]:
    """The row's numbers if there are several and they go up by one, else nothing."""
    cells = [cell for cell in row if _is_number(cell)]
    numbers = [int(cell) for cell in cells if cell.isdecimal()]
    return numbers if len(numbers) == len(cells) > 1 and all(b == a + 1 for a, b in pairwise(numbers)) else []


def _find_decimal(lines: Sequence[Line], rows: Sequence[list[str]], separator: str, earlier: str | None) -> str | None:
    votes: Counter[str] = Counter()
    doubtful = None
    for line, row in zip(lines, rows, strict=True):
        for cell in row[:1000]:
            marks = [mark for mark in OTHER_MARK if to_number(cell, mark) is not None] if _has_mark(cell) else []
            if len(marks) == 1:
                votes[marks[0]] += 1
            # 1.234 is in doubt only among semicolons, where a decimal comma is the custom; 1,234 only elsewhere.
            elif marks and ("." in cell) == (separator == ";"):
                doubtful = doubtful or (line.number, cell)
            elif marks and separator == ";":
                earlier = earlier or ","
    if votes:
        return votes.most_common(1)[0][0]
    if doubtful and not earlier:
        raise ValueError(
            f"on line {doubtful[0]}, {doubtful[1]!r} may be a fraction or a number of thousands. "
            "Name the decimal mark with --decimal '.' or --decimal ','."
        )
    return earlier


def _has_mark(cell: str) -> bool:
    return "." in cell or "," in cell
