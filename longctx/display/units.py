"""Numbers as people read them."""

import re
from contextlib import suppress

from longctx.errors import ConfigError


def parse_bytes(text: str) -> int:
    """A size such as 80GB or 24GiB. A bare number is GiB."""
    from pydantic import ByteSize, TypeAdapter, ValidationError  # which `longctx --help` does not need

    with suppress(ValidationError):
        if found := re.fullmatch(r"(\d*\.?\d+) ?([a-zA-Z]*)", text.strip()):  # ByteSize ignores what follows a unit
            return int(TypeAdapter(ByteSize).validate_python(found[1] + re.sub("(?i)i$", "iB", found[2] or "Gi")))
    raise ConfigError(f"{text!r} is not a size. Write it as 80GB or 24GiB.")


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:,.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"


def format_flops(count: float) -> str:
    for unit in ("", "K", "M", "G", "T", "P"):
        if count < 1000:
            return f"{count:.3g} {unit}FLOP"
        count /= 1000
    return f"{count:,.0f} EFLOP"
