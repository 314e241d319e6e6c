"""`AutoTokenizer` is the oracle, for every field of a folder that it reads."""

import io
import json
import sys
from functools import cache
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import transformers

from longctx.tokenizers import open_tokenizer
from longctx.tokenizers.export import sentencepiece_as_hf
from longctx.tokenizers.sentencepiece import SentencePieceTokenizer
from tests.helpers import prose
from tests.tuning import chat

TEXTS = [
    "go<plan>",
    "go <plan> on<PLAN>, a<plan>s",
    " the  sea , isn't it ?\n\n\t1851 <word>ship",
    "cafe\u0301 \ufb01 世界 🦇   ",
    prose(40),
]
SPECIAL_TEXTS = ["<s>the</s> sea</s>\nship <|endoftext|> a<extra> b <unk>", "a <turn> b<turn>c <mask>"]
VARIABLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask", "turn")
TEMPLATE = (
    "".join(f"{{{{ {name}_token if {name}_token is defined else '-' }}}} " for name in VARIABLES)
    + "{{ tools is none }} {{ documents is none }} {{ strftime_now('%%') }} {{ tools | tojson(false, 1) }}\n"
    + "{% for m in messages %}\n  {% if m.role == 'system' %}{% continue %}{% endif %}\n"
    + "{% generation %}{{ m | tojson(sort_keys=true) }}{% endgeneration %}{{ eos_token }}{{ m.content }}{% endfor %}"
    + "{{ 'go' if add_generation_prompt }}\n"
)
MESSAGES = [*chat("é <plan>?", system="s"), {"role": "assistant", "content": "a", "reasoning": "r", "name": None}]


@cache
def pieces(**options):
    model = io.BytesIO()
    settings = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False} | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(prose(60, seed) for seed in range(30)),
        model_writer=model,
        vocab_size=340,
        hard_vocab_limit=False,
        byte_fallback=True,
        minloglevel=2,
        **settings,
    )
    return {"tokenizer.model": model.getvalue()}


@cache
def pieces_as_json():
    """As Llama 2's is: a space before each stretch of text, and BOS."""
    tokenizer = SentencePieceTokenizer(pieces(), {"starts_with_bos": True})
    return {"tokenizer.json": sentencepiece_as_hf(tokenizer, tokenizer._model)["tokenizer.json"]}


@cache
def byte_level(padded=False):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([prose(900)], vocab_size=330, special_tokens=["<|endoftext|>"], show_progress=False)
    if padded:
        backend.enable_padding(pad_token="<|endoftext|>")
        backend.enable_truncation(1000)
    return {"tokenizer.json": backend.to_str().encode()}


def merges():
    model = json.loads(byte_level()["tokenizer.json"])["model"]
    lines = "".join(f"{left} {right}\n" for left, right in model["merges"])
    return {"vocab.json": json.dumps(model["vocab"]).encode(), "merges.txt": f"#version: 0.2\n{lines}".encode()}


def word_pieces():
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece(cleanup=False)
    backend.train_from_iterator(
        TEXTS, tokenizers.trainers.WordPieceTrainer(special_tokens=["<unk>"], show_progress=False)
    )
    return {"tokenizer.json": backend.to_str().encode()}


GENERIC = "PreTrainedTokenizerFast"
FOLDERS = {
    "llama": (pieces_as_json, "llama", "LlamaTokenizer"),
    "llama from pieces": (lambda: pieces(user_defined_symbols="<word>"), "llama", "LlamaTokenizerFast"),
    "llama named on bytes": (byte_level, "llama", "LlamaTokenizer"),
    "mistral": (pieces_as_json, "mistral", "LlamaTokenizer"),
    "mistral from pieces": (lambda: pieces(user_defined_symbols="<word>"), "mistral", "LlamaTokenizer"),
    "phi3": (pieces_as_json, "phi3", "LlamaTokenizer"),
    "unigram": (lambda: pieces(model_type="unigram", normalization_rule_name="nmt_nfkc"), "llama", GENERIC),
    "gemma": (pieces_as_json, "gemma3_text", "GemmaTokenizer"),
    "gemma from pieces": (lambda: pieces(add_dummy_prefix=False), "gemma3_text", None),
    "gpt2": (byte_level, "gpt2", None),
    "opt from merges": (merges, "opt", None),
    "gpt2 named": (byte_level, "llama", "GPT2Tokenizer"),
    "qwen2": (byte_level, "qwen2", "Qwen2Tokenizer"),
    "qwen3 from merges": (merges, "qwen3", "Qwen2Tokenizer"),
    "smollm3": (lambda: byte_level(padded=True), "smollm3", GENERIC),
    "word pieces": (word_pieces, "llama", GENERIC),
}


def listed(size, **flags):
    token = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized", "special"), False)
    tokens = [token | {"content": "<plan>"} | flags, token | {"content": "<turn>", "special": True} | flags]
    return {"added_tokens_decoder": dict(enumerate(tokens, size))}


ADDED_TOKEN = {"__type": "AddedToken", "content": "<turn>", "lstrip": True, "normalized": False, "special": True}
NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
# From the size of the vocabulary to tokenizer_config.json, with other files under their names.
FIELDS = {
    "nothing": lambda size: {},
    "added": listed,
    "added and stripping": lambda size: listed(size, lstrip=True, rstrip=True),
    "added as words": lambda size: listed(size, single_word=True, normalized=True),
    "added and named": lambda size: listed(size) | {"eos_token": "<plan>", "special_tokens_map.json": NAMED},
    "added_tokens.json": lambda size: {
        "eos_token": "<turn>",
        "added_tokens.json": {"<plan>": size, "<turn>": size + 1},
    },
    "special_tokens_map.json": lambda size: {
        "eos_token": "<extra>",
        "special_tokens_map.json": {"eos_token": "<turn>"},
    },
    "new names": lambda size: {"pad_token": "<extra>", "sep_token": ADDED_TOKEN, "cls_token": "<c>", "bos_token": None},
    "own names": lambda size: {"turn_token": "<turn>", "additional_special_tokens": ["<extra>"]},
    "extra names": lambda size: {"extra_special_tokens": {"turn_token": "<turn>"}},
    "add_bos_token": lambda size: NAMED | {"add_bos_token": True},
    "no bos": lambda size: NAMED | {"add_bos_token": False},
    "legacy": lambda size: {"legacy": True},
    "not legacy": lambda size: {"legacy": False},
    "prefix space": lambda size: {"add_prefix_space": True},
    "no prefix space": lambda size: {"add_prefix_space": False},
    "clean up": lambda size: {"clean_up_tokenization_spaces": True},
    "split special": lambda size: NAMED | {"split_special_tokens": True},
}


def write(folder, fields=FIELDS["nothing"]):
    make, model_type, class_name = FOLDERS[folder]
    for name, content in make().items():
        Path(name).write_bytes(content)
    settings = {"chat_template": TEMPLATE} | fields(open_tokenizer(".").vocab_size)
    settings |= {"config.json": {"model_type": model_type}} | ({"tokenizer_class": class_name} if class_name else {})
    for name in [name for name in settings if name.endswith(".json")]:
        Path(name).write_text(json.dumps(settings.pop(name)))
    Path("tokenizer_config.json").write_text(json.dumps(settings))


def assert_same(ours, theirs):
    assert (ours.bos_id, ours.eos_id, ours.pad_id) == (theirs.bos_token_id, theirs.eos_token_id, theirs.pad_token_id)
    for text in TEXTS:
        assert ours.encode_prompt(text) == theirs(text, split_special_tokens=True).input_ids, text
    for text in TEXTS + SPECIAL_TEXTS:
        ids = theirs.encode(text, add_special_tokens=False)
        assert ours.encode(text, parse_special=True) == ids, text
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    for tools in (None, [{"name": "é"}]):
        prompt = {"conversation": MESSAGES, "tools": tools, "add_generation_prompt": True}
        assert ours.render_chat(MESSAGES, tools=tools) == theirs.apply_chat_template(**prompt, tokenize=False)
        assert (
            ours.encode_chat(MESSAGES, tools=tools, parse_special=True)
            == theirs.apply_chat_template(**prompt).input_ids
        )


@pytest.mark.parametrize(
    ("folder", "fields"),
    [
        # The quick ones have each folder with several fields, and each field with several folders.
        pytest.param(folder, fields, marks=[pytest.mark.slow] * bool((row + column) % 5))
        for row, folder in enumerate(FOLDERS)
        for column, fields in enumerate(FIELDS)
    ],
)
def test_ids_text_special_ids_and_prompts_are_transformers(folder, fields):
    write(folder, FIELDS[fields])
    assert_same(open_tokenizer("."), transformers.AutoTokenizer.from_pretrained("."))


@pytest.mark.parametrize("folder", ["gpt2", "opt from merges", "llama"])
@pytest.mark.parametrize("alone", [False, True])
def test_an_export_gives_the_same_ids_beside_any_model(folder, alone):
    write(folder)
    if alone:
        Path("config.json").unlink()
        Path("tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "add_bos_token": True}))
    ours = open_tokenizer(".")
    Path("exported").mkdir()
    for name, content in (ours.hf_files() | {"config.json": b'{"model_type": "gemma3_text"}'}).items():
        Path("exported", name).write_bytes(content)
    assert_same(ours, transformers.AutoTokenizer.from_pretrained("exported"))


def test_a_stored_tokenizer_remembers_its_class():
    write("llama", listed)
    Path("stored").mkdir()
    open_tokenizer(".").save(Path("stored"))
    assert_same(open_tokenizer("stored"), transformers.AutoTokenizer.from_pretrained("."))


@pytest.mark.parametrize("where", ["settings", "files"])
def test_tools_choose_their_own_template(where):
    templates = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": TEMPLATE}]
    write("gpt2", lambda size: {"chat_template": templates} if where == "settings" else {})
    if where == "files":
        Path("chat_template.jinja").write_text("plain")
        Path("additional_chat_templates").mkdir()
        Path("additional_chat_templates/tool_use.jinja").write_text(TEMPLATE)
    assert_same(open_tokenizer("."), transformers.AutoTokenizer.from_pretrained("."))
    assert open_tokenizer(".").render_chat(MESSAGES) == "plain"


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_a_real_sentencepiece_model(model_type, real_data):
    Path("tokenizer.model").write_bytes((real_data / "tokenizers" / "mistral-v1" / "tokenizer.model").read_bytes())
    Path("config.json").write_text(json.dumps({"model_type": model_type}))
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": TEMPLATE}
    Path("tokenizer_config.json").write_text(json.dumps(settings))
    ours, theirs = open_tokenizer("."), transformers.AutoTokenizer.from_pretrained(".")
    assert_same(ours, theirs)
    text = (real_data / "wikitext2" / "wiki.test.raw").read_text()[:50_000] + Path(__file__).read_text()
    assert ours.encode(text, parse_special=True) == theirs.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"add_eos_token": True}, "a token after each text"),
        ({"tokenizer_class": "OwnTokenizer"}, "OwnTokenizer is unknown"),
    ],
)
def test_what_is_not_followed_gets_a_warning(settings, warning, logged):
    write("opt from merges", lambda size: settings)
    assert open_tokenizer(".").encode_prompt("the sea") == open_tokenizer(".").encode("the sea")
    assert warning in logged.text


def test_a_folder_is_resolved_once_and_again_if_the_kept_result_is_damaged(monkeypatch):
    monkeypatch.setenv("LONGCTX_CACHE", "cache")
    write("llama", listed)
    expected = open_tokenizer(".").encode(TEXTS[1])
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        assert open_tokenizer(".").encode(TEXTS[1]) == expected
    for kept in Path("cache/tokenizers").iterdir():
        kept.write_bytes(kept.read_bytes().replace(b"plan", b"plot"))
    assert open_tokenizer(".").encode(TEXTS[1]) == expected
