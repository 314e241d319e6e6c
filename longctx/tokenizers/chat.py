"""Chat templates in the dialect of Jinja that Hugging Face tokenizers carry."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from longctx.errors import DataError

Message = Mapping[str, str]

TEMPLATE_FILE = "chat_template.jinja"


def render_chat(
    template: str, messages: Sequence[Message], special_tokens: Mapping[str, str], *, prompt: bool = True
) -> str:
    """Render a conversation and, for a `prompt`, go on to where the next reply begins."""
    try:
        return _compiled(template).render(
            messages=messages,
            tools=None,
            documents=None,
            add_generation_prompt=prompt,
            strftime_now=datetime.now().strftime,
            **special_tokens,
        )
    except Exception as error:  # a template is a program, and may fail in any way
        raise DataError(f"The chat template failed: {error}. Change the messages, or the template.") from error


@lru_cache(maxsize=8)
def _compiled(template: str) -> Any:
    """Templates come from strangers, hence the sandbox."""
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    jinja.globals["raise_exception"] = refuse
    # transformers has a tag of its own to mark the replies. We find them without it, so any neutral block will do.
    return jinja.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", template))
