"""A text table's cells as they were written, and the types that they stand for."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any, TextIO

import numpy as np
import pandas as pd

from .layout import (
    MISSING,
    SEPARATORS,
    WHITESPACE,
    Layout,
    Line,
    NoNumbers,
    filled_width,
    find_layout,
    split,
    to_number,
)
from .text import COMMENT, HEAD_LINES, SKIPPED

# Among words, "none" and "-" may well be meant.
_MISSING_AMONG_WORDS = {"", "na", "n/a", "#n/a", "nan", "null", "?"}
_CODE = re.compile(r"0\d+")  # such as a postcode, whose zero would be lost as a number
_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)
# A spreadsheet would run text that starts so, unless an apostrophe stands before it.
FORMULA = re.compile(r"'*(?:[=@]|[-+\t\r].)", re.DOTALL)


@dataclass(frozen=True, eq=False)
class Text:
    cells: pd.DataFrame  # whose columns are numbered if the file has no header
    separator: str
    decimal: str | None


def _layout_of_words(head: list[Line], header: bool | None, decimal: str | None) -> Layout:
    """With no numbers to tell a header by, there is one unless the caller says not."""

    def usual_width(separator: str) -> int:
        return Counter(len(split(line.text, separator)) for line in head).most_common(1)[0][0]

    separator = max((mark for mark in SEPARATORS if mark != WHITESPACE), key=usual_width)
    width = usual_width(separator)
    first, *rest = list(dropwhile(lambda line: filled_width(split(line.text, separator)) < min(width, 2), head)) or head
    if header is False:
        return Layout(separator, width, decimal, None, first.number)
    if not rest:
        raise ValueError("it holds no rows below its header.")
    return Layout(separator, width, decimal, tuple(split(first.text, separator)[:width]), rest[0].number)


def _layout(texts: list[str], header: bool | None, decimal: str | None) -> Layout:
    head = [Line(number, text) for number, text in enumerate(texts[: 10 * HEAD_LINES], 1) if not SKIPPED.match(text)]
    if not head:
        raise ValueError("it holds no rows.")
    comments = [text for text in texts[: head[0].number - 1] if COMMENT.match(text)]
    try:
        layout = find_layout(head[:HEAD_LINES], comments[-1].lstrip("# ") if comments else "", header, decimal, {})
    except NoNumbers:
        return _layout_of_words(head[:HEAD_LINES], header, decimal)
    # Rows of words and holes at the top of a table can pass for its title, but not if a full row stands above them.
    above = [line for line in head if line.number < layout.first_line]
    full = [line for line in above if len(split(line.text, layout.separator)) == layout.width > 1]
    full = list(dropwhile(lambda line: filled_width(split(line.text, layout.separator)) < layout.width, full))
    if layout.separator == WHITESPACE or len(full) <= (layout.names is not None):
        return layout
    names = None if header is False else tuple(split(full[0].text, layout.separator))
    first_line = ([*full, Line(layout.first_line, "")][names is not None]).number
    return Layout(layout.separator, layout.width, layout.decimal, names, first_line)


def read_cells(file: TextIO, header: bool | None, decimal: str | None) -> Text:
    """A line with separators alone is a row whose cells are all missing, unless only such lines follow it."""
    texts = file.readlines()
    if any("\0" in text for text in texts):
        raise ValueError("it holds NUL bytes, so it is damaged or is not UTF-8 text.")
    layout = _layout(texts, header, decimal)
    while SKIPPED.match(texts[-1]):
        texts.pop()
    body = texts[layout.first_line - 1 :]
    if layout.separator == WHITESPACE:
        body = [text.replace("\t", " ").strip() + "\n" for text in body]
    reader = csv.reader(io.StringIO("".join(body)), delimiter=layout.separator, skipinitialspace=True, strict=True)
    rows = []
    try:
        for row in reader:
            if not row or COMMENT.match(row[0]) or (len(row) == 1 and not row[0].strip()):
                continue
            if len(row) < layout.width or any(cell.strip() for cell in row[layout.width :]):
                raise csv.Error(f"it has {len(row)} cells, where the table has {layout.width}")
            rows.append(row[: layout.width])
    except csv.Error as error:
        raise ValueError(
            f"line {layout.first_line + reader.line_num - 1}: {error}. Correct or remove that line."
        ) from error
    names = layout.names and [_plain(name) for name in layout.names]
    return Text(pd.DataFrame(rows, columns=names, dtype=object), layout.separator, layout.decimal)


def _plain(word: str) -> str:
    return word[1:] if word.startswith("'") and FORMULA.match(word) else word


def _number_in(cell: Any, decimal: str | None) -> Any:
    if not isinstance(cell, str):
        return cell if isinstance(cell, int | float) and not isinstance(cell, bool) else None
    if cell.lower() in MISSING | _MISSING_AMONG_WORDS:
        return np.nan
    return None if _CODE.fullmatch(cell) or cell.lower() in ("true", "false") else to_number(cell, decimal)


def _typed(cells: pd.Series, decimal: str | None) -> pd.Series:
    places, distinct = pd.factorize(cells)
    distinct = [_plain(cell.strip()) if isinstance(cell, str) else cell for cell in distinct]
    numbers = [_number_in(cell, decimal) for cell in distinct]
    if None not in numbers:
        values = pd.Series(np.array([*numbers, np.nan], float)[places], cells.index)
        return values.astype("Int64") if (values.dropna() % 1 == 0).all() and values.abs().max() < 2**53 else values
    words = [None if isinstance(cell, str) and cell.lower() in _MISSING_AMONG_WORDS else cell for cell in distinct]
    return pd.Series(np.array([*words, None], object)[places], cells.index).infer_objects()


def typed(cells: pd.DataFrame, decimal: str | None) -> pd.DataFrame:
    """A column whose cells are all numbers or missing becomes numbers. The others stay words."""
    columns = [_typed(own, decimal) for _, own in cells.items()]
    for words in (column for column in columns if column.dtype.kind == "O" and len(column) > 1):
        if _TOTAL.fullmatch(str(words.iloc[-1])) and (words == words.iloc[-1]).sum() == 1:
            raise ValueError(f"its last row is marked {words.iloc[-1]!r}, so it is no example. Remove that row.")
    return pd.concat(columns, axis=1).set_axis(cells.columns, axis=1)
