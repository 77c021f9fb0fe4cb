"""Markdown tables."""


def markdown(rows: list[list[str]]) -> str:
    """Return the rows as a table, of which the first is the header."""
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
