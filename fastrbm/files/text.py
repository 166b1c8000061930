"""Reads a delimited text table through pandas' C parser, a block of lines at a time."""

import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import pandas as pd

from .layout import OTHER_MARK, WHITESPACE, Layout, Line, filled_width, find_layout, split, to_number
from .table import BLOCK_CELLS, Flaw, Table, narrowest_integer

HEAD_LINES = 100
HEAD_CHARACTERS = 100_000
BLANK = re.compile(r'(?:[\s,;|]|"")*+')
COMMENT = re.compile(r"#+\s")  # not a bare '#', with which a row's #N/A starts too
OPENING_QUOTE = re.compile(r'(^|[,;|\t])"(?:[^"]|"")*+$')


def read_text(
    path: str, file: Iterable[str], header: bool | None, decimal: str | None, like: Mapping[str, Any]
) -> Table:
    lines = _lines(file)
    head: list[Line] = []
    comment, characters = "", 0
    for line in lines:
        if not COMMENT.match(line.text):
            head.append(line)
            characters += len(line.text)
        elif not head:
            comment = line.text.lstrip("# ")
        if len(head) == HEAD_LINES or (characters > HEAD_CHARACTERS and len(head) >= 6):
            break
    layout = find_layout(head, comment, header, decimal, like)

    body = (line for line in chain(head, lines) if line.number >= layout.first_line and not COMMENT.match(line.text))
    block_lines = max(1024, 2 * BLOCK_CELLS // layout.width)  # pandas pays for each column of each block
    flaws: dict[int, Flaw] = {}
    blocks = []
    while block := list(islice(body, block_lines)):
        blocks.append(_parse(block, layout, flaws))
    conventions = {"decimal": decimal, "names": layout.names and list(layout.names)}
    return Table(path, np.concatenate(blocks), layout.names, flaws=flaws, conventions=conventions)


def _lines(file: Iterable[str]) -> Iterator[Line]:
    """The numbered lines that hold something. A quoted cell may continue over several."""
    numbered = enumerate(file, 1)
    for number, text in numbered:
        if '"' in text and text.count('"') % 2 and OPENING_QUOTE.search(text):
            parts = [text]
            for _, more in numbered:
                parts.append(more)
                if more.count('"') % 2:
                    break
            else:
                raise ValueError(f"line {number} opens a quotation that is never closed.")
            text = "".join(parts)
        if not BLANK.fullmatch(text):
            yield Line(number, text)


def _parse(block: Sequence[Line], layout: Layout, flaws: dict[int, Flaw]) -> np.ndarray:
    """The block's values in the narrowest type that holds them. Cells without a number are added to `flaws`."""
    trailing = layout.separator + " \t\n"
    text = "\n".join(line.text.rstrip(trailing) for line in block)
    if "\0" in text:  # pandas would end the cell there and carry on
        raise ValueError("it holds NUL bytes, so it is damaged or is not UTF-8 text.")
    _check_widths(block[:1], layout)  # pandas takes the excess of a first row for an index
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
        _check_widths(block, layout)
        raise ValueError(f"lines {block[0].number} to {block[-1].number} are not a table ({error}).") from error
    if len(frame) != len(block):
        raise ValueError(f"lines {block[0].number} to {block[-1].number} have a quotation mark out of place.")
    _check_widths([block[row] for row in np.flatnonzero(frame[layout.width - 1].isna()).tolist()], layout)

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
        flaw = flaws.get(column) or _flaw(block[row].number, frame.iat[row, column], layout)
        flaws[column] = flaw._replace(cells=flaw.cells + int(bad[:, column].sum()))
    values[bad] = 0
    whole = (values == np.rint(values)).all()
    return values.astype(narrowest_integer(values.min(), values.max()) if whole else float, order="C")


def _check_widths(lines: Iterable[Line], layout: Layout) -> None:
    for line in lines:
        cells = split(line.text, layout.separator)
        if not filled_width(cells) <= layout.width <= len(cells):
            raise ValueError(
                f"line {line.number} ({line.text.strip()[:40]!r}) has {filled_width(cells)} cells where the table "
                f"has {layout.width}. Correct or remove that line."
            )


def _flaw(line: int, content: Any, layout: Layout) -> Flaw:
    cell = "" if pd.isna(content) else str(content).strip()
    mark = OTHER_MARK[layout.decimal or "."]
    curable = mark in cell and to_number(cell, mark) is not None
    return Flaw(f"line {line}", cell, cells=0, decimal=mark if curable else None)
