"""From a user's file to a model's input, and from samples back to a file."""

from .preprocessing import Preprocessing
from .read import read_table
from .table import LazyRows, Table
from .write import write_table

__all__ = ["LazyRows", "Preprocessing", "Table", "read_table", "write_table"]
