"""Any longctx model as a model of lm-evaluation-harness. Importing this needs that package."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from longctx.data.samples import Sample
from longctx.errors import ConfigError
from longctx.evaluation.batching import in_batches
from longctx.evaluation.replies import count_unanswered
from longctx.inference import GenerationConfig, NativeEngine, Stops, TextGenerator
from longctx.kernels import IGNORE
from longctx.models.base import LanguageModel
from longctx.models.registry import derived_seed
from longctx.runtime.sampling import Sampling
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.reasoning import answer_in, ready_to_answer

log = logging.getLogger(__name__)

_Pair = tuple[list[int], list[int]]  # a context and its continuation
_NO_EFFECT = (("num_beams", 1), ("repetition_penalty", 1))


class HarnessModel(TemplateLM):  # type: ignore[misc]
    """It encodes, cuts and stops as the harness's own Hugging Face model does."""

    def __init__(self, model: LanguageModel, tokenizer: Tokenizer, max_length: int, batch_size: int, seed: int) -> None:
        super().__init__()
        self._model, self._tokenizer, self._max_length, self._seed = model, tokenizer, max_length, seed
        self._batch_size = 1 if model.config.depends_on_call_length else batch_size
        self._engine, self._batches = NativeEngine(model), 0
        self.unanswered = 0  # replies that ended while thinking

    @property
    def eot_token_id(self) -> int | None:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        return self._tokenizer.encode_prompt("")[0]

    @property
    def tokenizer_name(self) -> str:
        return self._tokenizer.fingerprint

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        encode = self._tokenizer.encode if add_special_tokens is False or not string else self._tokenizer.encode_prompt
        return encode(string, parse_special=True)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if add_generation_prompt:
            return self._tokenizer.render_chat(chat_history)
        *earlier, begun = chat_history  # the start of the reply
        return ready_to_answer(self._tokenizer.render_chat(earlier)) + begun["content"]

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        pairs = [(context or [self.prefix_token_id], continuation) for _, context, continuation in requests]
        if (longest := max((len(continuation) for _, continuation in pairs), default=0)) > self._max_length:
            raise ConfigError(
                f"A continuation has {longest:,} tokens, and --max-length is {self._max_length:,}. Raise it."
            )
        lengths = [len(context) + len(continuation) for context, continuation in pairs]
        self._note_cuts(sum(length > self._max_length + 1 for length in lengths))
        return in_batches(self._score, pairs, lengths, self._batch_size, doing="Scoring")

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        def windows(text: str) -> Iterator[_Pair]:
            rolling = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self._max_length, 1)
            return map(make_disjoint_window, rolling)

        documents = [list(windows(*request.args)) for request in requests]
        scores = iter(self._loglikelihood_tokens([(None, *pair) for document in documents for pair in document]))
        return [sum(score for score, _ in islice(scores, len(document))) for document in documents]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        alike: defaultdict[str, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            alike[repr(request.args[1])].append(index)
        replies: dict[int, str] = {}
        for indices in alike.values():
            texts = self._replies([requests[index].args[0] for index in indices], requests[indices[0]].args[1])
            replies |= zip(indices, texts, strict=True)
        named = {
            f"{request.task_name} document {request.doc_id}, request {index}": replies[index]
            for index, request in enumerate(requests)
        }
        self.unanswered += count_unanswered(named, "Raise the task's max_gen_toks.")
        return [answer_in(replies[index]) for index in range(len(requests))]

    def _replies(self, prompts: Sequence[str], given: dict[str, Any]) -> list[str]:
        settings = dict(normalize_gen_kwargs(given))
        stops = list(filter(None, settings.pop("until")))
        most, samples = settings.pop("max_gen_toks"), settings.pop("do_sample")
        drawing = {name: settings.pop(name, None) or None for name in ("temperature", "top_k", "top_p")}
        if unknown := [name for name, value in settings.items() if (name, value) not in _NO_EFFECT]:
            raise ConfigError(
                f"The task's generation_kwargs have {', '.join(unknown)}, which longctx lacks. Take them out."
            )
        if (room := self._max_length - most) <= 0:
            raise ConfigError(
                f"The task asks for {most:,} new tokens, and --max-length is {self._max_length:,}. Raise it."
            )
        sampling = Sampling.parse(drawing | {"temperature": drawing["temperature"] or 1.0} if samples else {})
        encoded = [self.tok_encode(prompt) or [self.prefix_token_id] for prompt in prompts]
        self._note_cuts(sum(len(ids) > room for ids in encoded))

        # The rows of a batch share their noise, and a sparse model's neurons.
        size = self._batch_size if sampling.greedy and not self._model.config.decodes_sparsely else 1
        cut, complete = [ids[-room:] for ids in encoded], partial(self._complete, most, sampling, stops)
        return in_batches(complete, cut, list(map(len, cut)), size, doing="Generating")

    def _score(self, pairs: Sequence[_Pair]) -> list[tuple[float, bool]]:
        samples = []
        for context, continuation in pairs:
            tokens = np.array((context + continuation + [0] * (not continuation))[-self._max_length - 1 :])
            scored = np.arange(len(tokens) - 1)[::-1] < len(continuation)
            samples.append(Sample(tokens[:-1], np.where(scored, tokens[1:], IGNORE), np.zeros_like(tokens[1:])))
        return self._engine.loglikelihood(samples)

    def _complete(self, most: int, sampling: Sampling, stops: Sequence[str], prompts: Sequence[list[int]]) -> list[str]:
        self._batches += 1
        sampling = sampling.replace(seed=derived_seed(self._seed, self._batches))
        config = GenerationConfig(
            most, sampling, Stops.of_model(self._model.config, self._tokenizer).including((), stops)
        )
        rows = TextGenerator(self._engine, self._tokenizer).generate(prompts, config, mark_reasoning=True)
        return [row.text for row in rows]

    def _note_cuts(self, count: int) -> None:
        if count:
            log.warning("%d prompts lose their start, to fit in %d tokens (--max-length).", count, self._max_length)
