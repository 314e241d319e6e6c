"""From prompts to text. Every front end goes through this."""

from collections.abc import Callable, Sequence
from typing import Literal

from longctx.inference.engine import Engine, GenerationConfig
from longctx.inference.stopping import StopStrings
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.streaming import IncrementalDecoder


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
        hidden = self._spellings.get(token, "")
        if last:
            text += self._decoder.rest()
        text = self._cutter.push(text, last=last, hidden=hidden)
        if last or self._cutter.matched:
            self.finish_reason = "stop" if stopped or self._cutter.matched else "length"
        self.text += text
        return text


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
        progress: Callable[[int], object] | None = None,
        on_text: Callable[[int, str], object] | None = None,
    ) -> list[Completion]:
        """Complete the prompts as one batch.

        Args:
            prompts: the token ids of each row.
            config: how many tokens to add, how to choose them, and where to stop.
            continue_text: decode a completion as going on from its prompt, which keeps a leading space.
            progress: called with the size of each chunk of the prefill.
            on_text: called for each token, with its row and the text that it makes certain, which may be empty.
        """
        rows = [Completion(self.tokenizer, config, prompt if continue_text else ()) for prompt in prompts]
        for tokens in self.engine.stream(prompts, config, progress):
            for index, (row, token) in enumerate(zip(rows, tokens, strict=True)):
                if row.finish_reason is None:
                    text = row.push(token)
                    if on_text is not None:
                        on_text(index, text)
            if all(row.finish_reason for row in rows):
                break
        return rows
