"""A server whose tiny model writes what a test dictates, as far as the reply's grammar lets it."""

import json
from contextlib import contextmanager
from functools import cache

import anthropic
import pytest
import tokenizers

from longctx.runtime.sampling import Sampler
from longctx.tokenizers.huggingface import HuggingFaceTokenizer
from tests.helpers import saved, tiny_model
from tests.serving.servers import running
from tests.tuning import chat_tokenizer

TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
JSON_CALL = (
    """{{ '<tool_call>\n{"name": "' + f.name + '", "arguments": ' + f.arguments | tojson + '}\n</tool_call>' }}"""
)


def template(call=JSON_CALL, start=""):
    """ChatML with tools and reasoning. `call` writes the function `f`, and `start` ends the prompt."""
    return (
        """{% if tools %}{{ '<|im_start|>system\n' + tools | tojson }}"""
        """ Give "name" and "arguments" in <tool_call></tool_call>.<|im_end|>{% endif %}"""
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
        "{% if m.reasoning_content %}{{ '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}{% endif %}"
        "{{ '<tool_response>' + m.content + '</tool_response>' if m.role == 'tool' else m.content }}"
        + ("{% for f in m.tool_calls | map(attribute='function') %}" if call else "")
        + ("{{ '\n' if m.content or not loop.first }}" + call + "{% endfor %}" if call else "")
        + "{{ '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{{ mood }}"
        "{% if enable_thinking is false %}<think></think>{% else %}" + start + "{% endif %}{% endif %}"
    )


@cache
def agent_tokenizer(chat_template=None, special=()):
    """Its tags are tokens but not special ones, as in Qwen, Granite and SmolLM3, unless they are among `special`."""
    files = chat_tokenizer(chat_template or template()).files
    backend = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
    backend.add_special_tokens(list(special))
    backend.add_tokens([tag for tag in TAGS if tag not in special])
    return HuggingFaceTokenizer(files | {"tokenizer.json": backend.to_str().encode()}, {})


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


class Script:
    """A logits processor that favours its next token, until that is drawn, and failing that its last."""

    def __init__(self, tokens):
        self._tokens = tokens

    def apply(self, logits):
        logits = logits.clone()
        logits[0, self._tokens[0]] += 1e4
        logits[0, self._tokens[-1]] += 1e3
        return logits

    def accept(self, tokens):
        if len(self._tokens) > 1 and tokens.item() == self._tokens[0]:
            self._tokens = self._tokens[1:]


@contextmanager
def scripted(folder, tokenizer=None, variant="llama", **settings):
    """`server.says(texts)` dictates the next replies; others are random. `server.prompts` are the ids that it got."""
    tokenizer, scripts = tokenizer or agent_tokenizer(), []
    sizes = {"max_position_embeddings": 4096} | ({"n_layers": 1} if variant == "llama" else {})
    model = tiny_model(variant, vocab_size=tokenizer.vocab_size, eos_token_ids=[tokenizer.eos_id], **sizes)

    def sampler(sampling, device, prompts, processors):
        return Sampler(sampling, device, prompts, [scripts.pop(0), *processors] if scripts else processors)

    def says(*texts):
        scripts[:] = [Script(tokenizer.encode(text + "<|im_end|>", parse_special=True)) for text in texts]

    with (
        pytest.MonkeyPatch.context() as patch,
        running(saved(model, folder / "base", tokenizer), **settings) as server,
    ):
        scheduler, submit = server.service.scheduler, server.service.scheduler.submit
        patch.setattr("longctx.inference.replies.Sampler", sampler)
        patch.setattr(scheduler, "submit", lambda jobs, to: server.prompts.append(jobs[0].prompt) or submit(jobs, to))
        server.says, server.prompts = says, []
        server.anthropic = anthropic.Anthropic(base_url=server.root, api_key=server.client.api_key, max_retries=0)
        yield server
