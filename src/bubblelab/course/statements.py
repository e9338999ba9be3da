"""The statements that a learner's kernel has run: their source, and the names that they alter."""

import ast
from collections.abc import Mapping
from typing import Any

RESTORED = "_restored_statements"  # the notebook's name for the source of what was run from its saved file


def sources_run(namespace: Mapping[str, Any]) -> list[str]:
    """The code that this kernel has run. Cells come last, since they replace what was taken from the file."""
    return [*namespace.get(RESTORED, []), *namespace.get("In", [])]


def source_of(node: ast.stmt, cell: str) -> str:
    """A function or class as it was typed, with its comments. Other statements may share a line."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        first = min(each.lineno for each in [node, *node.decorator_list])
        return "\n".join(cell.splitlines()[first - 1 : node.end_lineno])
    return ast.unparse(node)


def altered_by(node: ast.AST) -> set[str]:
    match node:
        case ast.Assign(
            targets=[ast.Subscript(value=ast.Name(id=name)) | ast.Attribute(value=ast.Name(id=name))]
        ):
            return {name}
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name)))):
            return {name}
        case ast.For() | ast.While() | ast.If() | ast.With():
            return set().union(*map(altered_by, node.body))
    return set()
