"""Files for an RBM: tables with words and holes, alignments, and genotypes."""

import io
import os
import re
import zipfile
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import pandas as pd

from . import biology
from .cells import Text, read_cells, typed
from .read import explained, is_array_file, peek, read_table, unpacked
from .table import dense_rows

_STARTS = {
    "parquet": rb"PAR1",
    "vcf": rb"##fileformat=VCF|BCF\x02",
    "stockholm": rb"\s*# STOCKHOLM",
    "fasta": rb"(\s*[#;][^\r\n]*[\r\n])*\s*>[^\r\n]*[\r\n]\s*[A-Za-z.*?-]",
}


@dataclass(frozen=True, eq=False)
class Records:
    """A file's contents, as `read_records` returns them.

    Attributes:
        data: What an RBM takes: a data frame, or a Series of aligned sequences by their titles.
        text: For a text table, its cells as they were written, and how.
    """

    data: Any
    text: Text | None = None


def record_format(path: str | os.PathLike[str], variable: str | None = None) -> str | None:
    """The format of a file that only `read_records` reads, or else None."""
    with open(path, "rb") as file, explained(path):
        if peek(file).startswith(b"PK\x03\x04") and "xl/workbook.xml" in zipfile.ZipFile(file).namelist():
            return "excel"
        file.seek(0)
        start = peek(unpacked(file, variable)).removeprefix(b"\xef\xbb\xbf")
    return next((name for name, pattern in _STARTS.items() if re.match(pattern, start)), None)


def _sheet(file: IO[bytes], variable: str | None, header: bool | None) -> pd.DataFrame:
    sheets = pd.read_excel(file, sheet_name=None, header=None, dtype=object, keep_default_na=False, na_values=[""])
    sheets = {name: sheet.dropna(how="all").dropna(how="all", axis=1) for name, sheet in sheets.items()}
    sheets = {name: sheet for name, sheet in sheets.items() if sheet.size}
    if variable not in sheets and (variable is not None or len(sheets) != 1):
        raise ValueError(f"this workbook's sheets are {', '.join(sheets) or 'empty'}. Choose with --variable NAME.")
    sheet = sheets[variable] if variable else sheets.popitem()[1]
    titles = int((sheet.notna().sum(axis=1) > min(sheet.shape[1] - 1, 1)).argmax())  # rows of one cell
    sheet = sheet.iloc[titles:]
    if header is False or (header is None and not any(isinstance(cell, str) for cell in sheet.iloc[0])):
        return sheet.set_axis(range(sheet.shape[1]), axis=1).reset_index(drop=True)
    return (
        sheet.iloc[1:].set_axis(sheet.iloc[0].fillna("").map(str).str.strip().tolist(), axis=1).reset_index(drop=True)
    )


def read_records(
    path: str | os.PathLike[str], *, variable: str | None = None, header: bool | None = None, decimal: str | None = None
) -> Records:
    """Reads a table or an alignment for `fastrbm.RBM`. The format goes by the file's first bytes.

    Args:
        path: A text table; a FASTA, A2M, A3M, Stockholm, VCF, Parquet or Excel file; or any that `read_table` takes.
        variable: Picks a sheet, an array, or a member of a zip archive.
        header, decimal: Overrule what a table seems to have. `decimal` is "." or ",".

    Example:
        >>> _ = open("family.fasta", "w").write(">one\\nAC-T\\n>two\\nACGT\\n")
        >>> fastrbm.files.read_records("family.fasta").data["two"]
        'ACGT'
    """
    path, kind = os.fspath(path), record_format(path, variable)
    if kind is None and is_array_file(path, variable):
        return Records(pd.DataFrame(np.asarray(dense_rows(read_table(path, variable=variable).values, slice(None)))))
    with open(path, "rb") as file, explained(path):
        if kind == "vcf":
            return Records(biology.read_vcf(path))
        if kind == "excel":
            return Records(typed(_sheet(file, variable, header), decimal))
        if kind == "parquet":
            return Records(pd.read_parquet(unpacked(file, variable)))
        with io.TextIOWrapper(unpacked(file, variable), encoding="utf-8-sig") as lines:
            if kind is not None:
                return Records((biology.read_fasta if kind == "fasta" else biology.read_stockholm)(lines))
            text = read_cells(lines, header, decimal)
        return Records(typed(text.cells, text.decimal), text)
