"""A table as text: as a CSV file, and as the rows that a report prints."""

from typing import Any

import numpy as np
import pandas as pd

from labutils.stats import format_quantity


def csv_bytes(table: pd.DataFrame) -> bytes:
    """Return the table as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    table = table.drop(columns="fields", errors="ignore").rename(columns=inert)
    return table.astype(object).map(inert).to_csv(index=False).encode()


def text_rows(table: pd.DataFrame) -> list[list[str]]:
    """Return the header and rows as they appear in the report."""

    def cell(value: Any) -> str:
        is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool)
        return format_quantity(float(value)) if is_number else str(value)

    return [[cell(value) for value in row] for row in [table.columns, *table.itertuples(index=False)]]
