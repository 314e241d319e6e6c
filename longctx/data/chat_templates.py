"""The chat templates that have names. They are Jinja, so that a tuned model's tokenizer can carry its own."""

from longctx.config.schema import ChatTemplate
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.chat import TEMPLATE_FILE

_SYSTEM_AND_TURNS = r"""
{%- set has_system = messages[0].role == 'system' %}
{%- set system = messages[0].content if has_system else none %}
{%- set turns = messages[1:] if has_system else messages %}
"""

_TEMPLATES = {
    "no": r"""
{%- if turns | length > 2 %}{{ raise_exception('the template `no` takes a single turn') }}{% endif %}
{{- (system + '\n\n' if has_system else '') + turns[0].content }}
{%- if turns | length == 2 %}{{ ' ' + turns[1].content + eos_token }}{% endif %}
""",
    "mistral": r"""
{%- for turn in turns %}
    {%- if turn.role == 'user' %}
        {{- '[INST] ' + (system + '\n\n' if has_system and loop.first else '') + turn.content + ' [/INST]' }}
    {%- else %}
        {{- ' ' + turn.content + '</s>' }}
    {%- endif %}
{%- endfor %}
""",
    "llama-2": r"""
{%- for turn in turns %}
    {%- if turn.role == 'user' %}
        {{- '[INST] ' + ('<<SYS>>\n' + system + '\n<</SYS>>\n\n' if has_system and loop.first else '') }}
        {{- turn.content + ' [/INST]' }}
    {%- else %}
        {{- ' ' + turn.content + ' </s><s>' }}
    {%- endif %}
{%- endfor %}
""",
    "llama-3": r"""
{%- for message in messages %}
    {{- '<|start_header_id|>' + message.role + '<|end_header_id|>\n\n' + message.content + '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}
""",
    "qwen": r"""
{{- '<|im_start|>system\n' + (system if has_system else 'You are a helpful assistant.') + '<|im_end|>\n' }}
{%- for turn in turns %}
    {{- '<|im_start|>' + turn.role + '\n' + turn.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""",
}


def with_chat_template(tokenizer: Tokenizer, name: ChatTemplate) -> Tokenizer:
    """The tokenizer with that template in place of its own. `hf` is its own."""
    if name == "hf":
        return tokenizer
    start = "{{- bos_token }}" if tokenizer.starts_with_bos and tokenizer.bos_id is not None else ""
    template = start + _SYSTEM_AND_TURNS.rstrip() + _TEMPLATES[name]
    return type(tokenizer)({**tokenizer.files, TEMPLATE_FILE: template.encode()}, tokenizer.options)
