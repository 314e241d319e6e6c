"""Chat templates in the dialect of Jinja that Hugging Face tokenizers carry."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from longctx.errors import ConfigError, DataError

Message = Mapping[str, Any]  # a `role` and a `content`, and whatever else a template reads, such as `tool_calls`
Tool = Mapping[str, Any]  # the JSON schema of a function

TEMPLATE_FILE = "chat_template.jinja"
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
DATE_VARIABLE = "LONGCTX_DATE"
FIXED_DATE = datetime(2026, 1, 1)  # in training and evaluation, whose results must not depend on the day


def current_date() -> datetime:
    """What a template is told that the time is. A date that stays the same keeps a prompt's prefix the same."""
    if not (given := os.environ.get(DATE_VARIABLE)):
        return datetime.now()
    try:
        return datetime.fromisoformat(given)
    except ValueError:
        raise ConfigError(f"{DATE_VARIABLE}={given} is not a date. Write it as 2026-01-31, or unset it.") from None


def render_chat(
    template: str,
    messages: Sequence[Message],
    special_tokens: Mapping[str, str],
    *,
    now: datetime,
    tools: Sequence[Tool] | None = None,
    prompt: bool = True,
    options: Mapping[str, Any] | None = None,
) -> str:
    """Render a conversation and, for a `prompt`, go on to where the next reply begins."""
    try:
        return _compiled(template).render(
            {"documents": None, **(options or {})},
            messages=[_as_templates_expect(message) for message in messages],
            tools=tools,
            add_generation_prompt=prompt,
            strftime_now=now.strftime,
            **special_tokens,
        )
    except Exception as error:  # a template is a program, and may fail in any way
        raise DataError(f"The chat template failed: {error}. Change the messages, or the template.") from error


def _as_templates_expect(message: Message) -> Message:
    """Like transformers, leave out what is null, and give reasoning the two names that templates look for."""
    given = {name: value for name, value in message.items() if value is not None}
    reasoning = next((given[name] for name in REASONING_FIELDS if name in given), None)
    return given if reasoning is None else {"thinking": reasoning, **given, "reasoning_content": reasoning}


@lru_cache(maxsize=8)
def _compiled(template: str) -> Any:
    """Templates come from strangers, hence the sandbox."""
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    def to_json(
        value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
    ) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = to_json
    jinja.globals["raise_exception"] = refuse
    # transformers has a tag of its own to mark the replies. We find them without it, so any neutral block will do.
    return jinja.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", template))
