"""Reads a delimited text table through pandas' C parser, a block of lines at a time."""

import io
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, count, islice, takewhile
from typing import Any, TextIO

import numpy as np
import pandas as pd

from .layout import OTHER_MARK, WHITESPACE, Layout, Line, filled_width, find_layout, split, to_number
from .table import BLOCK_CELLS, Flaw, Table, narrowest_integer

HEAD_LINES = 100  # from which the layout is worked out, unless they are very long
HEAD_CHARACTERS = 100_000
BLOCK_LINES = 1024  # at least, because pandas pays for each column of each block
COMMENT = re.compile(r"#+\s")  # not a bare '#', with which a row's #N/A starts too
SKIPPED = re.compile(rf'{COMMENT.pattern}|(?:[\s,;|]|"")*+$')
OPENING_QUOTE = re.compile(r'(^|[,;|\t])"(?:[^"]|"")*+$')


@dataclass(frozen=True)
class Block:
    """Lines and their numbers, as two lists because an object for each line would cost more than parsing it."""

    numbers: list[int]
    texts: list[str]

    def line(self, row: int) -> Line:
        return Line(self.numbers[row], self.texts[row])


def read_text(path: str, file: TextIO, header: bool | None, decimal: str | None, like: Mapping[str, Any]) -> Table:
    texts = _read_lines(file)
    comments = [text for text in takewhile(SKIPPED.match, texts) if COMMENT.match(text) and text.strip("# \n")]
    blocks = _blocks(texts, file)
    first = next(blocks, None)
    if first is None:
        raise ValueError("it holds no rows of numbers.")
    head_lines = min(HEAD_LINES, 6 + HEAD_CHARACTERS // len(first.texts[-1]), len(first.texts))
    head = [first.line(row) for row in range(head_lines)]
    layout = find_layout(head, comments[-1].lstrip("# ") if comments else "", header, decimal, like)

    start = first.numbers.index(layout.first_line)
    flaws: dict[int, Flaw] = {}
    body = chain([Block(first.numbers[start:], first.texts[start:])], blocks)
    values = np.concatenate([_parse(block, layout, flaws) for block in body])
    conventions = {"decimal": decimal, "names": layout.names and list(layout.names)}
    return Table(path, values, layout.names, flaws=flaws, conventions=conventions)


def _read_lines(file: TextIO) -> list[str]:
    texts = file.readlines(2 * BLOCK_CELLS)
    return texts + list(islice(file, max(0, BLOCK_LINES - len(texts))))


def _blocks(texts: list[str], file: TextIO) -> Iterator[Block]:
    """The lines that hold something, of `texts` and then the rest of the file."""
    first_number = 1
    while texts:
        for row in [row for row, text in enumerate(texts) if '"' in text]:
            if texts[row].count('"') % 2 and OPENING_QUOTE.search(texts[row]):
                _join_quoted(texts, row, file, first_number)
        rows = [row for row, text in enumerate(texts) if not SKIPPED.match(text)]
        if rows:
            yield Block([first_number + row for row in rows], [texts[row] for row in rows])
        first_number += len(texts)
        texts = _read_lines(file)


def _join_quoted(texts: list[str], row: int, file: TextIO, first_number: int) -> None:
    """Move the lines over which a quoted cell continues to its first one, leaving them empty."""
    for end in count(row + 1):
        if end == len(texts):
            texts.append(file.readline())
        if not texts[end]:
            raise ValueError(f"line {first_number + row} opens a quotation that is never closed.")
        if texts[end].count('"') % 2:
            texts[row : end + 1] = ["".join(texts[row : end + 1])] + [""] * (end - row)
            return


def _parse(block: Block, layout: Layout, flaws: dict[int, Flaw]) -> np.ndarray:
    """The block's values in the narrowest type that holds them. Cells without a number are added to `flaws`."""
    trailing = layout.separator + " \t\n"
    text = "\n".join([text.rstrip(trailing) for text in block.texts])
    lines = f"lines {block.numbers[0]} to {block.numbers[-1]}"
    if "\0" in text:  # pandas would end the cell there and carry on
        raise ValueError("it holds NUL bytes, so it is damaged or is not UTF-8 text.")
    _check_widths(block, [0], layout)  # pandas takes the excess of a first row for an index
    try:
        frame = pd.read_csv(
            io.BytesIO(text.encode()),
            sep=r"\s+" if layout.separator == WHITESPACE else layout.separator,
            decimal=layout.decimal or ".",
            names=range(layout.width),
            skipinitialspace=True,
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        _check_widths(block, range(len(block.texts)), layout)
        raise ValueError(f"{lines} are not a table ({error}).") from error
    if len(frame) != len(block.texts):
        raise ValueError(f"{lines} have a quotation mark out of place.")
    _check_widths(block, np.flatnonzero(frame[layout.width - 1].isna()).tolist(), layout)

    is_numeric = np.array([dtype.kind in "biuf" for dtype in frame.dtypes])
    numbers = frame.loc[:, is_numeric].to_numpy()
    if is_numeric.all() and numbers.dtype.kind in "bi":
        return numbers.astype(narrowest_integer(numbers.min(), numbers.max()), order="C")
    values = np.empty(frame.shape, order="F")
    values[:, is_numeric] = numbers
    for column in np.flatnonzero(~is_numeric).tolist():
        codes, cells = pd.factorize(frame[column], use_na_sentinel=False)
        values[:, column] = np.array([to_number(str(cell).strip(), layout.decimal) for cell in cells], float)[codes]

    bad = ~np.isfinite(values)
    for column in np.flatnonzero(bad.any(axis=0)).tolist():
        row = int(bad[:, column].argmax())
        flaw = flaws.get(column) or _flaw(block.numbers[row], frame.iat[row, column], layout)
        flaws[column] = flaw._replace(cells=flaw.cells + int(bad[:, column].sum()))
    values[bad] = 0
    whole = (values == np.rint(values)).all()
    return values.astype(narrowest_integer(values.min(), values.max()) if whole else float, order="C")


def _check_widths(block: Block, rows: Iterable[int], layout: Layout) -> None:
    for line in map(block.line, rows):
        cells = split(line.text, layout.separator)
        if not filled_width(cells) <= layout.width <= len(cells):
            raise ValueError(
                f"line {line.number} ({line.text.strip()[:40]!r}) does not have the table's {layout.width} cells "
                f"but {filled_width(cells)}. Correct or remove that line."
            )


def _flaw(line: int, content: Any, layout: Layout) -> Flaw:
    cell = "" if pd.isna(content) else str(content).strip()
    mark = OTHER_MARK[layout.decimal or "."]
    curable = mark in cell and to_number(cell, mark) is not None
    return Flaw(f"line {line}", cell, cells=0, decimal=mark if curable else None)
