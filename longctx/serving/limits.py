"""How much a request may hold. Each limit is checked before the work that it bounds."""

from collections.abc import Mapping
from typing import Any

from longctx.display.units import format_bytes
from longctx.serving.api_error import ApiError

MAX_MESSAGES, MAX_PROMPTS, MAX_STOPS, MAX_STOP_CHARS, MAX_LOGPROBS = 10_000, 256, 64, 256, 20
MAX_TOOLS, MAX_BIASES, MAX_DEPTH = 512, 1024, 100
MAX_SCHEMA_CHARS = 100_000  # of all the schemas that a reply is held to
MAX_JSON_NODES = 250_000  # objects, arrays, keys and strings
MAX_JSON_VALUES = 2_000_000  # beyond the ids of one full context
MAX_DIGITS = 300  # the time to parse an integer is quadratic
CHARS_PER_TOKEN = 32  # prose has about 4


def check_queue(requests: int, limit: int) -> None:
    if requests >= limit:
        message = f"The server has {limit:,} requests already. Try again, or raise --max-requests."
        raise ApiError(429, "queue_full", message)


def check_body(size: int, limit: int) -> None:
    if size > limit:
        message = f"The body is larger than {format_bytes(limit)}. Send less, or raise --max-body."
        raise ApiError(413, "body_too_large", message)


def check_json(body: bytes, max_context: int) -> None:
    """Count the values without parsing them, which would take up to thirty times the body's size, and the GIL."""
    parts = body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * MAX_JSON_NODES + 2)
    between_strings, max_values = b"".join(parts[::2]), MAX_JSON_VALUES + max_context
    if len(parts) // 2 + between_strings.count(b"{") + between_strings.count(b"[") > MAX_JSON_NODES:
        message = (
            f"The body has more than {MAX_JSON_NODES:,} objects, arrays, keys and strings. "
            f"Send less: at most {MAX_MESSAGES:,} messages, or {MAX_PROMPTS} prompts."
        )
        raise ApiError(400, "too_many_values", message)
    if between_strings.count(b",") > max_values:
        raise ApiError(400, "too_many_values", f"The body has more than {max_values:,} values. Send fewer ids at once.")
    if b"0" * (MAX_DIGITS + 1) in between_strings.translate(bytes.maketrans(b"123456789", b"0" * 9)):
        raise ApiError(400, "invalid_value", f"The body has a number of more than {MAX_DIGITS} digits. Round it.")


def count_characters(value: Any, depth: int = 0) -> int:
    """Count those of the strings in a JSON value, and refuse one that code which recurses could not walk."""
    if depth > MAX_DEPTH:
        raise ApiError(400, "invalid_value", f"The request has JSON more than {MAX_DEPTH} levels deep. Flatten it.")
    if isinstance(value, Mapping):
        return sum(len(name) + count_characters(item, depth + 1) for name, item in value.items())
    if isinstance(value, list | tuple):
        return sum(count_characters(item, depth + 1) for item in value)
    return len(value) if isinstance(value, str) else 1
