"""Reading users' files: tables through DuckDB, arrays through numpy, and nothing through pickle."""

from lossd.files.blocks import Block, Column, take, tidy
from lossd.files.reading import (
    check_empty_rows,
    is_file_spec,
    read_argument,
    read_arguments,
    read_array,
    read_blocks,
    split_spec,
)

__all__ = [
    "Block",
    "Column",
    "check_empty_rows",
    "is_file_spec",
    "read_argument",
    "read_arguments",
    "read_array",
    "read_blocks",
    "split_spec",
    "take",
    "tidy",
]
