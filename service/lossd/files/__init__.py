"""Reading users' files: tables through Arrow, arrays through numpy, and nothing through pickle."""

from lossd.files.blocks import Block, read_ahead, take
from lossd.files.columns import Column, tidy
from lossd.files.paths import STANDARD_INPUT, files_in, is_file_spec, split_spec
from lossd.files.reading import read_argument, read_arguments, read_blocks

__all__ = [
    "STANDARD_INPUT",
    "Block",
    "Column",
    "files_in",
    "is_file_spec",
    "read_ahead",
    "read_argument",
    "read_arguments",
    "read_blocks",
    "split_spec",
    "take",
    "tidy",
]
