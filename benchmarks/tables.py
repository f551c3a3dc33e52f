"""A benchmark's results as tables: Markdown for people, and JSON for figures.py."""

import json
from pathlib import Path
from typing import Any

#: Each row's cells by column. The first column names the row.
Table = list[dict[str, Any]]


def number(value: float) -> str:
    """A figure with as many digits as its noise allows: 0.05, 2.7, 43,907."""
    if isinstance(value, int) or value >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def markdown(rows: Table) -> str:
    """Numbers are aligned right, and a cell that a row lacks is empty."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    numeric = [any(isinstance(row.get(column), int | float) for row in rows) for column in columns]
    cells = [[row.get(column, "") for column in columns] for row in rows]
    lines = [
        columns,
        ["--:" if is_numeric else "---" for is_numeric in numeric],
        *([cell if isinstance(cell, str) else number(cell) for cell in row] for row in cells),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def report(tables: dict[str, Table], json_file: Path | None) -> None:
    for title, rows in tables.items():
        print(f"\n### {title}\n\n{markdown(rows)}", flush=True)
    if json_file:
        json_file.write_text(json.dumps(tables, indent=1))
