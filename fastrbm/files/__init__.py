"""From a user's file to a model's input, and from samples back to a file."""

from .preprocessing import Preprocessing
from .read import read_table
from .records import Records, read_records
from .table import LazyRows, Table
from .write import write_table

__all__ = ["LazyRows", "Preprocessing", "Records", "Table", "read_records", "read_table", "write_table"]
