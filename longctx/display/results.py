"""A command's result, as one JSON object or as a table."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, Literal

from rich import box
from rich.table import Table

from longctx.display.console import is_rank_zero, stdout
from longctx.display.units import format_bytes, format_flops


def show_result(result: Any, *, as_json: bool) -> None:
    """Show a dataclass. In a table, the words of a field's name choose its unit."""
    if not is_rank_zero():
        return
    values = asdict(result)
    if as_json:
        print(json.dumps(_finite(values), default=str))
        return
    summary = Table(box=None, show_header=False, pad_edge=False)
    summary.add_column(style="bold")
    summary.add_column(overflow="fold")
    tables = []
    for name, value in values.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            tables.append(_table(value))
        elif isinstance(value, dict):
            for part, item in value.items():
                summary.add_row(f"{_label(name)}: {_label(part)}", _format(f"{name}_{part}", item))
        elif value is not None:
            summary.add_row(_label(name), _format(name, value))
    stdout.print(summary, *tables, crop=False)


def _table(rows: Sequence[Mapping[str, Any]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    names = [name for name in rows[0] if any(row[name] not in (None, []) for row in rows)]
    for name in names:
        side: Literal["left", "right"] = "left" if isinstance(rows[0][name], str | list) else "right"
        words = [*_label(name).split(), *(word for row in rows for word in _format(name, row[name]).split())]
        table.add_column(_label(name), justify=side, overflow="fold", min_width=min(max(map(len, words)), 20))
    for row in rows:
        table.add_row(*(_format(name, row[name]) for name in names))
    return table


def _label(name: str) -> str:
    return name if "." in name else name.replace("_", " ")  # a setting is shown as it is typed


def _format(name: str, value: Any) -> str:
    words = name.split("_")
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value)) or ("none" if name == "approximations" else "")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    if "bytes" in words:
        return f"{value:,.0f}" if value < 2**20 else format_bytes(value)
    if "flops" in words:
        return format_flops(value)
    if "share" in words:
        return f"{value:.0%}"
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.4g}"


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
