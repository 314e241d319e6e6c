"""From prompts to text. Every front end goes through this."""

from collections.abc import Callable, Sequence
from typing import Literal

from longctx.inference.engine import Engine, GenerationConfig
from longctx.inference.stopping import Stops, StopStrings
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.reasoning import CLOSING, MARKS, OPENING, has_only_reasoning, opens_reasoning
from longctx.tokenizers.streaming import IncrementalDecoder

_OPENING_TOKENS = 16  # enough for the mark and the line breaks after it, byte by byte


class Completion:
    """The continuation of one prompt, as its tokens arrive."""

    def __init__(self, tokenizer: Tokenizer, config: GenerationConfig, context: Sequence[int] = ()) -> None:
        self._config, self._decoder = config, IncrementalDecoder(tokenizer, context)
        self._cutter = StopStrings(config.stops.strings)
        self._spellings = config.stops.special_spellings(tokenizer)
        self.text = ""
        self.token_ids: list[int] = []  # with the stop token, if one came
        self.finish_reason: Literal["length", "stop"] | None = None if config.max_new_tokens else "length"

    def push(self, token: int) -> str:
        """Take the next token, and return the text that has become certain."""
        self.token_ids.append(token)
        stopped = token in self._config.stops.token_ids
        last = stopped or len(self.token_ids) == self._config.max_new_tokens
        text = "" if stopped else self._decoder.push(token)
        if last:
            text += self._decoder.rest()
        text = self._before_stop(token, text, last)
        if last or self._cutter.matched:
            self.finish_reason = "stop" if stopped or self._cutter.matched else "length"
        self.text += text
        return text

    def _before_stop(self, token: int, text: str, last: bool) -> str:
        return self._cutter.push(text, last=last, hidden=self._spellings.get(token, ""))


class MarkedCompletion(Completion):
    """Its text has the marks of its reasoning, even if they are special tokens or the prompt gave the first.

    No stop string cuts the reasoning.
    """

    def __init__(
        self, tokenizer: Tokenizer, config: GenerationConfig, prompt: Sequence[int], context: Sequence[int]
    ) -> None:
        super().__init__(tokenizer, config, context)
        spellings = Stops(strings=tuple(MARKS)).special_spellings(tokenizer)
        self._marks = {token: MARKS[spelling] for token, spelling in spellings.items()}
        ending = (self._marks.get(token) or tokenizer.decode([token]) for token in prompt[-_OPENING_TOKENS:])
        self.text = OPENING if opens_reasoning("".join(ending)) else ""
        self._answers = False

    def _before_stop(self, token: int, text: str, last: bool) -> str:
        text = self._marks.get(token, "") + text
        if not self._answers and has_only_reasoning(self.text + text):
            return text
        self._answers = CLOSING in self.text
        return super()._before_stop(token, text, last)


class TextGenerator:
    """A loaded model and its tokenizer, for any number of calls."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer) -> None:
        self.engine, self.tokenizer = engine, tokenizer

    def generate(
        self,
        prompts: Sequence[list[int]],
        config: GenerationConfig,
        *,
        continue_text: bool = False,
        mark_reasoning: bool = False,
        progress: Callable[[int], object] | None = None,
        on_text: Callable[[int, str], object] | None = None,
    ) -> list[Completion]:
        """Complete the prompts as one batch.

        Args:
            prompts: the token ids of each row.
            config: how many tokens to add, how to choose them, and where to stop.
            continue_text: decode a completion as going on from its prompt, which keeps a leading space.
            mark_reasoning: make `MarkedCompletion`s, from whose text the answer can be told.
            progress: called with the size of each chunk of the prefill.
            on_text: called for each token, with its row and the text that it makes certain, which may be empty.
        """
        contexts = [prompt if continue_text else [] for prompt in prompts]
        rows = [
            MarkedCompletion(self.tokenizer, config, prompt, context)
            if mark_reasoning
            else Completion(self.tokenizer, config, context)
            for prompt, context in zip(prompts, contexts, strict=True)
        ]
        for tokens in self.engine.stream(prompts, config, progress):
            for index, (row, token) in enumerate(zip(rows, tokens, strict=True)):
                if row.finish_reason is None:
                    text = row.push(token)
                    if on_text is not None:
                        on_text(index, text)
            if all(row.finish_reason for row in rows):
                break
        return rows
