"""DuckDB, set up to download nothing."""

import glob
from pathlib import Path

import duckdb


def connect() -> duckdb.DuckDBPyConnection:
    """Files are read side by side, so each gets one thread."""
    off = ("autoinstall_known_extensions", "autoload_known_extensions", "allow_community_extensions")
    database = duckdb.connect(config={**dict.fromkeys(off, False), "threads": 1, "temp_directory": ""})
    database.execute(
        "SET enable_progress_bar = false; SET disable_parquet_prefetching = true;"
        "SET enable_external_file_cache = false; SET lock_configuration = true"
    )
    return database


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def file_name(path: Path) -> str:
    return literal(glob.escape(str(path.absolute())))
