"""The SQL that turns cells into numbers. Columns go by position (c0, c1, ...), so no name is ever part of a query."""

import duckdb

from lossd.files.blocks import Column

_SPACES = "' \t\n\u00a0\u202f'"
# DuckDB's types that numpy and the wire format share.
_NATIVE = {"DOUBLE", "FLOAT", "BIGINT", "INTEGER", "SMALLINT", "TINYINT", "UTINYINT", "BOOLEAN"}


def connect() -> duckdb.DuckDBPyConnection:
    """A database that downloads nothing and writes nothing. Files are read side by side, so each gets one thread."""
    off = ("autoinstall_known_extensions", "autoload_known_extensions", "allow_community_extensions")
    database = duckdb.connect(config={**dict.fromkeys(off, False), "threads": 1, "temp_directory": ""})
    database.execute(
        "SET enable_progress_bar = false; SET disable_parquet_prefetching = true;"
        "SET enable_external_file_cache = false; SET lock_configuration = true"
    )
    return database


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def trimmed(cell: str) -> str:
    return f"trim({cell}, {_SPACES})"


def text(cell: str) -> str:
    """As `tidy` has it, and NULL if that is nothing."""
    spaced = f"replace({cell}::VARCHAR, '\u00a0', ' ')"
    return f"nullif(nfc_normalize({trimmed(spaced)}), '')"


def class_index(cell: str, column: Column) -> str:
    fold = "lower({})" if column.ignores_case else "{}"
    names = ", ".join(fold.format(literal(name)) for name in column.classes)
    return f"(list_position([{names}], {fold.format(text(cell))}) - 1)::BIGINT"


def typed_number(cell: str, kind: str) -> str:
    if kind in _NATIVE:
        return cell
    return f"{cell}::BIGINT" if kind in ("USMALLINT", "UINTEGER") else written_number(f"{cell}::VARCHAR")


def written_number(cell: str, decimal_mark: str = ".") -> str:
    """NULL unless the text is a number. A bare cast would take 1_0 for 10 and 1e999 for infinity."""
    if decimal_mark == ",":
        cell = f"replace(replace({cell}, '.', '?'), ',', '.')"
    tidied = f"replace({trimmed(cell)}, '\u2212', '-')"
    return f"""CASE
        WHEN contains({cell}, '_') THEN NULL
        WHEN isfinite(TRY_CAST({cell} AS DOUBLE)) THEN TRY_CAST({cell} AS DOUBLE)
        WHEN lower({tidied}) IN ('true', 'false') THEN {tidied}::BOOLEAN::DOUBLE
        WHEN isfinite(TRY_CAST({tidied} AS DOUBLE)) OR {cell} ILIKE '%n%' THEN TRY_CAST({tidied} AS DOUBLE)
    END"""


def each_element(cell: str, depth: int, element: str) -> str:
    """Apply `element`, an expression in `x`, to everything in lists nested `depth` deep."""
    for _ in range(depth - 1):
        element = f"list_transform(x, lambda x: {element})"
    return f"list_transform({cell}, lambda x: {element})"
