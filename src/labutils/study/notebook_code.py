"""Runs a notebook's code in this process, with no kernel, as far as its last call of `measure`."""

import ast
import linecache
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec


def run_until_measured(notebook: Path, parameters: dict[str, Any]) -> None:
    statements = list(_statements(notebook))
    measuring = {"measure", "measure_shared"}
    end = 0
    for number, (statement, _) in enumerate(statements, 1):
        if statement and measuring & _names_in(statement):
            if isinstance(statement, ast.FunctionDef):
                measuring.add(statement.name)
            else:
                end = number
    namespace: dict[str, Any] = {"__name__": "__main__", "display": lambda *_, **__: None}
    for statement, file_name in statements[:end]:
        if statement:
            exec(compile(ast.Module([statement], type_ignores=[]), file_name, "exec"), namespace)
        else:
            namespace |= parameters


def _statements(notebook: Path) -> Iterator[tuple[ast.stmt | None, str]]:
    """Yield each statement with a name for its cell, and None where papermill would put the parameters."""
    cells = [cell for cell in msgspec.json.decode(notebook.read_bytes())["cells"] if cell["cell_type"] == "code"]
    tagged = [cell for cell in cells if "parameters" in cell["metadata"].get("tags", [])]
    if not tagged:
        yield None, ""
    for number, cell in enumerate(cells):
        source = re.sub(r"^( *)[%!]+[a-z].*", r"\1pass", "".join(cell["source"]), flags=re.MULTILINE)  # IPython's own
        file_name = f"<{notebook.stem} cell {number}>"
        # A trial's key is made from its source, which `inspect` looks for here.
        linecache.cache[file_name] = (len(source), None, f"{source}\n".splitlines(keepends=True), file_name)
        for statement in ast.parse(source).body:
            yield statement, file_name
        if tagged and cell is tagged[0]:
            yield None, ""


def _names_in(statement: ast.stmt) -> set[str]:
    nodes = list(ast.walk(statement))
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return attributes | {node.id for node in nodes if isinstance(node, ast.Name)}
