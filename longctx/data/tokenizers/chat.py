"""Chat templates in the dialect of Jinja that Hugging Face tokenizers carry."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NoReturn

from longctx.errors import DataError


def render_chat(template: str, messages: Sequence[Mapping[str, str]], special_tokens: Mapping[str, str]) -> str:
    """Render a conversation up to where the next reply begins. Templates come from strangers, hence the sandbox."""
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    jinja.globals.update(raise_exception=refuse, strftime_now=datetime.now().strftime)
    try:
        return jinja.from_string(template).render(
            messages=messages, tools=None, documents=None, add_generation_prompt=True, **special_tokens
        )
    except TemplateError as error:
        raise DataError(f"The chat template failed: {error}. Change the messages, or use a plain prompt.") from error
