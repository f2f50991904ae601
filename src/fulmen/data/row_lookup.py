"""Datasets whose `__getitem__` only looks up one row of some tensors. A batch is then one lookup in each."""

import ast
import inspect
import textwrap
from typing import Any

import torch
from torch import Tensor

Layout = str | list["Layout"] | dict[Any, "Layout"]  # The names of attributes, arranged as a sample is.


def layout_of(dataset: object) -> Layout | None:
    """None unless the source proves it, as `return {"x": self.x[index], "y": self.y[index]}` does."""
    kind = type(dataset)
    function = getattr(kind, "__getitem__", None)
    if not inspect.isfunction(function) or kind.__getattribute__ is not object.__getattribute__:
        return None
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
    except (OSError, SyntaxError):
        return None
    if not isinstance(definition, ast.FunctionDef) or len(definition.args.args) != 2:
        return None
    body = definition.body[ast.get_docstring(definition) is not None :]
    if len(body) != 1 or not isinstance(body[0], ast.Return):
        return None
    names: set[str] = set()
    try:
        layout = _layout(body[0].value, *(argument.arg for argument in definition.args.args), names=names)
    except LookupError:
        return None
    is_current = names == set(function.__code__.co_names)  # The file may have been edited since it was imported.
    return layout if is_current and not any(hasattr(kind, name) for name in names) else None


def _layout(node: ast.expr | None, owner: str, index: str, *, names: set[str]) -> Layout:
    match node:
        case ast.Subscript(ast.Attribute(ast.Name(found), name), ast.Name(key)) if (found, key) == (owner, index):
            names.add(name)
            return name
        case ast.Tuple(members) | ast.List(members) if members:
            return [_layout(member, owner, index, names=names) for member in members]
        case ast.Dict(keys, values) if keys and all(isinstance(key, ast.Constant) for key in keys):
            pairs = zip(keys, values, strict=True)
            return {key.value: _layout(value, owner, index, names=names) for key, value in pairs}  # type: ignore[union-attr]
    raise LookupError


def look_up(dataset: object, layout: Layout, rows: Tensor) -> Any:
    """What torch's `default_collate` makes of those samples. It raises `KeyError` if a column is no plain tensor."""
    if isinstance(layout, list):
        return [look_up(dataset, part, rows) for part in layout]
    if isinstance(layout, dict):
        return {key: look_up(dataset, part, rows) for key, part in layout.items()}
    column = getattr(dataset, layout, None)
    if type(column) is not Tensor or column.layout != torch.strided or column.is_nested:
        raise KeyError(layout)
    return rows_in(column, rows)


def rows_in(column: Tensor, rows: Tensor) -> Tensor:
    """`column[rows]` copies element by element, and takes several times as long."""
    is_plain = type(column) is Tensor and column.is_cpu and rows.ndim == 1 and rows.min() >= 0
    return (column.index_select(0, rows) if is_plain else column[rows]).contiguous()
