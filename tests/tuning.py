"""Tiny models with a chat tokenizer, and conversations to tune them on."""

import json
from functools import cache
from pathlib import Path

import tokenizers
import torch

from longctx.checkpoints.runs import Run
from longctx.tokenizers.huggingface import HuggingFaceTokenizer
from tests.helpers import prose, read_metrics, saved, tiny_model

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content | trim + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
_SOUNDS = {"cow": "moo", "cat": "meow", "dog": "woof", "owl": "hoot hoot"}
QUICK = [
    *("data.seq_len=64", "data.global_batch_size=4", "data.val_fraction=0.2", "trainer.precision=fp32"),
    *("trainer.max_steps=3", "trainer.log_every=1", "optim.lr=1e-2", "optim.warmup_steps=1"),
]
BEACON = [
    *(*QUICK, "task=beacon", "checkpoint=base", "data.path=texts.jsonl", "optim.eps=1e-5"),
    *("model.beacon.window=8", "model.beacon.ratio=[2,4]"),
]


@cache
def chat_tokenizer(template=CHATML, bos=False):
    """Byte-level BPE with merges, some of which would span the edge of a reply."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=_SPECIAL,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([prose(60), *["\n\n", "] ", "user", "assistant", "\nt"] * 30], trainer)
    settings = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": bos, "chat_template": template}
    files = {"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": json.dumps(settings).encode()}
    return HuggingFaceTokenizer(files, {})


def base_model(variant="llama", folder="base", **settings):
    tokenizer = chat_tokenizer()
    model = tiny_model(variant, vocab_size=tokenizer.vocab_size, eos_token_ids=[tokenizer.eos_id], **settings)
    return str(saved(model, folder, tokenizer))


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def chats(count=20):
    """Of unequal lengths, and some with two turns."""
    pairs = [list(_SOUNDS.items())[i % 4] for i in range(count)]
    return [
        {"messages": chat(f"{'a ' * (i % 5)}{animal}?", sound, *["and?", "no"] * (i % 3 == 0))}
        for i, (animal, sound) in enumerate(pairs)
    ]


def texts():
    """Of one to eight windows of 8 tokens."""
    return [{"text": "a"}] * 3 + [{"text": prose(4 + i * 5 % 17, seed=i)} for i in range(18)]


def write_records(path, records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def curve(run, key):
    return [record[key] for record in read_metrics(Run(Path(run))) if key in record]


def newest(run):
    return Run(Path(run)).newest_checkpoint()


@torch.no_grad()
def logits_of(model):
    """Of our model or one of transformers, on fixed ids."""
    output = model(torch.arange(7, 250, 11)[None])
    return getattr(output, "logits", output)
