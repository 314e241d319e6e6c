"""Numbers as people read them."""

import re

from longctx.errors import ConfigError


def parse_bytes(text: str) -> int:
    """A size such as 80GB or 24GiB. A bare number is GiB."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([MGT])(i?)B?)?", text.strip(), re.IGNORECASE)
    if found is None:
        raise ConfigError(f"{text!r} is not a size. Write it as 80GB or 24GiB.")
    number, prefix, binary = found.groups()
    return int(float(number) * (1000 if prefix and not binary else 1024) ** (2 + "MGT".index((prefix or "G").upper())))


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
