"""Telling a reply's reasoning, which stands between `<think>` and `</think>`, from its answer."""

import re

OPENING, CLOSING = "<think>", "</think>"
CHANNEL_OPENING, CHANNEL_CLOSING = "<|channel>", "<channel|>"  # Gemma 4 has these special tokens in their place
MARKS = {OPENING: OPENING, CLOSING: CLOSING, CHANNEL_OPENING: OPENING, CHANNEL_CLOSING: CLOSING}
_REASONING = re.compile(rf"{OPENING}.*?(?:{CLOSING}\s*|\Z)", re.DOTALL)


def answer_in(reply: str) -> str:
    """Return the reply without its reasoning. Some models never open that, and only close it."""
    _, closing, answer = _REASONING.sub("", reply).rpartition(CLOSING)
    return answer.lstrip() if closing else answer


def has_only_reasoning(reply: str) -> bool:
    """Return whether the reply has reasoned and not yet begun to answer."""
    return OPENING in reply and not answer_in(reply).strip()


def opens_reasoning(prompt: str) -> bool:
    """Return whether the prompt ends by opening the reasoning, as DeepSeek-R1's template does."""
    return prompt.rstrip().endswith(OPENING)


def ready_to_answer(prompt: str) -> str:
    """Close any reasoning that the prompt opens, so that the start of an answer can follow."""
    return f"{prompt}\n{CLOSING}\n\n" if opens_reasoning(prompt) else prompt
