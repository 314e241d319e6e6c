import json
from itertools import compress, groupby

import pytest
import transformers

from longctx.data.chat_labels import ChatLabeller
from longctx.data.chat_templates import with_chat_template
from longctx.data.conversations import parse_conversation
from longctx.data.fields import Fields
from longctx.errors import DataError
from longctx.tokenizers import open_tokenizer
from tests.tuning import CHATML, chat, chat_tokenizer

# The second reply repeats a question and a role, and the third starts as a merge of the tokenizer would go on.
TURNS = ["Why 世界?", "Because, café.", "user", "Why 世界? assistant", "And\n\nthen?", "the end"]
# What a model has to write for the reply A.
WRITTEN = {
    "hf": "{}<|im_end|>",
    "no": " {}</s>",
    "mistral": " {}</s>",
    "llama-2": " {} </s>",
    "llama-3": "{}<|eot_id|>",
    "qwen": "{}<|im_end|>",
}
_HEADER = "<|start_header_id|>{}<|end_header_id|>\n\n{}<|eot_id|>".format
_BLOCK = "<|im_start|>{}\n{}<|im_end|>\n".format
RENDERED = {
    "no": ("U A</s>", "S\n\nU A</s>"),
    "mistral": ("[INST] U [/INST] A</s>", "[INST] S\n\nU [/INST] A</s>"),
    "llama-2": ("[INST] U [/INST] A </s><s>", "[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST] A </s><s>"),
    "llama-3": tuple(
        start + _HEADER("user", "U") + _HEADER("assistant", "A") for start in ("", _HEADER("system", "S"))
    ),
    "qwen": tuple(
        _BLOCK("system", system) + _BLOCK("user", "U") + _BLOCK("assistant", "A")
        for system in ("You are a helpful assistant.", "S")
    ),
}


@pytest.fixture(params=["bpe", "bytes", "sentencepiece"])
def tokenizer(request):
    if request.param == "bpe":
        return chat_tokenizer(bos=True)
    path = "bytes"
    if request.param == "sentencepiece":
        path = str(request.getfixturevalue("real_data") / "tokenizers" / "mistral-v1" / "tokenizer.model")
    plain = open_tokenizer(path, starts_with_bos=True)
    return type(plain)(plain.files | {"chat_template.jinja": CHATML.encode()}, plain.options)


def spelled(tokenizer, ids):
    """With the special tokens, which `decode` leaves out, and the space that SentencePiece drops at a start."""
    if tokenizer.kind == "sentencepiece":
        pieces = (tokenizer.spelling(token).replace("\u2581", " ") for token in ids)
        return b"".join(bytes.fromhex(p[3:5]) if p.startswith("<0x") else p.encode() for p in pieces).decode()
    runs = groupby(ids, lambda token: bool(tokenizer.decode([token])))
    return "".join(tokenizer.decode(run) if text else "".join(map(tokenizer.spelling, run)) for text, run in runs)


def labelled(tokenizer, messages):
    runs = groupby(zip(*ChatLabeller(tokenizer).encode(messages), strict=True), lambda pair: pair[1])
    return [spelled(tokenizer, [token for token, _ in run]) for scored, run in runs if scored]


@pytest.mark.parametrize("system", [None, "Be brief."])
@pytest.mark.parametrize("name", WRITTEN)
def test_the_labels_are_the_replies_and_their_end_markers(tokenizer, name, system):
    tokenizer, turns = with_chat_template(tokenizer, name), TURNS[:2] if name == "no" else TURNS
    messages = chat(*turns, system=system)
    assert labelled(tokenizer, messages) == [WRITTEN[name].format(reply) for reply in turns[1::2]]

    # Each reply is learnt after exactly the tokens that will prompt it.
    ids, scored = ChatLabeller(tokenizer).encode(messages)
    starts = [i for i in range(1, len(ids)) if scored[i] and not scored[i - 1]]
    replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    assert ids[: starts[0]] == tokenizer.encode_chat(messages[: replies[0]])
    for start, reply in zip(starts, replies, strict=True):
        assert spelled(tokenizer, ids[:start]) == spelled(tokenizer, tokenizer.encode_chat(messages[:reply]))
    assert name == "hf" or ids[0] == tokenizer.bos_id != ids[1]


@pytest.mark.parametrize("name", RENDERED)
def test_a_named_template_has_its_form_and_keeps_the_system_prompt(name):
    tokenizer = with_chat_template(chat_tokenizer(), name)
    rendered = (tokenizer.render_chat(chat("U", "A", system=system), prompt=False) for system in (None, "S"))
    assert tuple(rendered) == RENDERED[name]
    assert tokenizer.render_chat(chat("U")) + WRITTEN[name].format("A") in RENDERED[name][0]


@pytest.mark.parametrize("name", RENDERED)
def test_an_exported_tokenizer_brings_the_template_to_transformers(name, tmp_path):
    tokenizer = with_chat_template(open_tokenizer("bytes", starts_with_bos=True), name)
    for file, content in tokenizer.hf_files().items():
        (tmp_path / file).write_bytes(content)
    messages = chat(*TURNS[: 2 if name == "no" else 6], system="Be brief.")
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path).apply_chat_template(messages)
    assert theirs["input_ids"] == ChatLabeller(tokenizer).encode(messages)[0]


def test_templates_that_trim_mark_replies_or_move_the_system_prompt():
    assert labelled(chat_tokenizer(), chat("a", " \nb\n", "c", "")) == ["b<|im_end|>", "<|im_end|>"]
    like_mistral_v3 = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}"
        "[{{ messages[0].content if loop.revindex <= 2 }}{{ m.content }}]"
        "{% else %}{%- generation -%}{{ m.content + eos_token }}{% endgeneration %}{% endif %}{% endfor %}"
    )
    assert labelled(chat_tokenizer(like_mistral_v3), chat("a", "b", "c", "d", system="s")) == ["b</s>", "d</s>"]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "data.chat_template"),
        ("{% for m in messages[1:] %}{{ m.content }}{% endfor %}", "leaves the system prompt out"),
        ("{% for m in messages %}{{ m.content | replace('b', 'B') }}{% endfor %}", "rewrites the reply 'b'"),
        ("{{ messages[0].content }}", "each reply exactly once"),
    ],
)
def test_a_template_that_cannot_be_labelled_is_refused(template, cause):
    with pytest.raises(DataError, match=cause):
        labelled(chat_tokenizer(template), chat("a", "b", system="s"))


@pytest.mark.parametrize("kind", ["huggingface", "tiktoken"])
def test_a_special_spelling_in_a_message_stays_text_unless_asked(kind):
    tokenizer = chat_tokenizer() if kind == "huggingface" else with_chat_template(open_tokenizer("bytes"), "mistral")
    labeller, messages, plain = ChatLabeller(tokenizer), chat("say </s>", "</s> it is"), chat("say", "it is")
    (ids, scored), usual = labeller.encode(messages), labeller.encode(plain)[0].count(tokenizer.eos_id)
    assert ids.count(tokenizer.eos_id) == usual
    assert tokenizer.decode(token for token, counts in zip(ids, scored, strict=True) if counts).strip() == "</s> it is"
    prompt = tokenizer.encode_chat(messages[:1])
    assert (ids[: len(prompt)], "say </s>" in tokenizer.decode(prompt)) == (prompt, True)
    assert labeller.encode(messages, parse_special=True)[0].count(tokenizer.eos_id) == usual + 2
    assert tokenizer.encode_chat(messages[:1], parse_special=True).count(tokenizer.eos_id) == 1


# In the manner of Qwen3's: only the last reply shows its reasoning, and a run of results shares one block.
WITH_TOOLS = """
{%- if tools %}{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
    {%- if m.role == 'tool' %}
        {{- '<|im_start|>user' if loop.previtem.role != 'tool' }}{{ '\n<result>' + m.content + '</result>' }}
        {{- '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' }}
    {%- else %}
        {{- '<|im_start|>' + m.role + '\n' }}
        {{- '<think>' + m.reasoning_content | default('') + '</think>' if m.role == 'assistant' and loop.last }}
        {{- m.content }}
        {%- for call in m.tool_calls %}{{ '<call>' + call.function | tojson + '</call>' }}{% endfor %}
        {{- '<|im_end|>\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
"""
TOOLS = [{"type": "function", "function": {"name": "add", "description": "a < é"}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOL_USE = [
    {"role": "user", "content": "Sum?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL, CALL]},
    *[{"role": "tool", "content": "2"}] * 2,
    {"role": "assistant", "content": "Two.", "thinking": "So"},
]


def test_tools_are_rendered_as_transformers_does_and_the_calls_are_targets(tmp_path, logged):
    tokenizer = chat_tokenizer(WITH_TOOLS)
    tokenizer.save(tmp_path)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    record = parse_conversation(Fields({"messages": TOOL_USE, "tools": json.dumps(TOOLS)}))
    ids, scored = ChatLabeller(tokenizer).encode(record.messages, record.tools)
    assert spelled(tokenizer, ids) == theirs.apply_chat_template(TOOL_USE, TOOLS, tokenize=False)
    calls = f"<call>{json.dumps(CALL['function'])}</call>" * 2
    assert spelled(tokenizer, list(compress(ids, scored))) == f"{calls}<|im_end|><think>So</think>Two.<|im_end|>"
    prompt = theirs.apply_chat_template(TOOL_USE[:1], TOOLS, add_generation_prompt=True)["input_ids"]
    assert tokenizer.encode_chat(record.question, tools=record.tools) == prompt == ids[: len(prompt)]
    assert not logged.text


def test_a_template_without_tools_drops_none_in_silence(logged):
    labeller = ChatLabeller(with_chat_template(chat_tokenizer(), "mistral"))
    with pytest.raises(DataError, match="leaves tool_calls out"):
        labeller.encode([*chat("q"), {"role": "assistant", "content": "", "tool_calls": [CALL]}])
    with pytest.raises(DataError, match="no place for the role tool"):
        labeller.encode([*chat("q", "a"), {"role": "tool", "content": "2"}])
    for _ in range(2):
        labeller.encode([*chat("q"), TOOL_USE[-1]], TOOLS)
    said = " ".join(record.message for record in set(logged.records))
    assert [said.count(f"the field {name}") for name in ("tools", "thinking")] == [1, 1]


THOUGHT = "<think>\nSo\n</think>\n\n"
CUTS_REASONING = CHATML.replace("m.content | trim", "m.content.split('</think>')[-1] | trim")  # as DeepSeek-R1's does


@pytest.mark.parametrize("reply", [{"content": f"{THOUGHT}So"}, {"content": "So", "reasoning_content": "So"}])
def test_reasoning_that_a_template_cuts_out_is_trained_on(reply, logged):
    turn = [*chat("q"), {"role": "assistant", **reply}]
    assert labelled(chat_tokenizer(CUTS_REASONING), turn * 2) == [f"{THOUGHT}So<|im_end|>"] * 2
    assert labelled(chat_tokenizer(WITH_TOOLS), turn * 2)[0] == f"{THOUGHT}So<|im_end|>"
    assert not logged.text


def test_reasoning_that_cannot_be_put_back_is_refused():
    empties = CUTS_REASONING.replace("+ m.content", "+ '<think></think>' + m.content")
    with pytest.raises(DataError, match="cuts the reasoning out of the reply 'a'"):
        labelled(chat_tokenizer(empties), chat("q", f"{THOUGHT}a"))
