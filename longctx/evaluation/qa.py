"""Questions with known answers: asking them, scoring the replies, and keeping those."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.config.schema import EvalConfig
from longctx.data.chat_templates import with_chat_template
from longctx.data.conversations import Conversation
from longctx.data.fields import naming_place
from longctx.data.record_samples import Counts, Limits
from longctx.data.records import Record
from longctx.errors import DataError
from longctx.evaluation.batching import in_batches
from longctx.evaluation.overlap import mean_scores
from longctx.files import write_lines
from longctx.files.text import uncompressed_name
from longctx.inference import Engine, GenerationConfig, Stops, TextGenerator
from longctx.models.registry import derived_seed, meta_model
from longctx.runtime.sampling import Sampling
from longctx.tokenizers import Tokenizer

log = logging.getLogger(__name__)


class Question(NamedTuple):
    number: int  # of its record, from 0
    prompt: list[int]
    answers: list[str]


@dataclass(frozen=True)
class QADataset:
    questions: list[Question]
    counts: Counts
    settings: EvalConfig
    generation: GenerationConfig
    tokenizer: Tokenizer

    def predictions(self, engine: Engine, batch_size: int, dp_size: int = 1) -> list[str]:
        """The replies. Each of `dp_size` ranks that hold the whole model takes a share of the questions."""
        sampling, generator = self.generation.sampling, TextGenerator(engine, self.tokenizer)

        def answer(batch: list[Question]) -> list[str]:
            own = sampling.replace(seed=derived_seed(sampling.seed, batch[0].number))
            rows = generator.generate([question.prompt for question in batch], self.generation._replace(sampling=own))
            return [row.text.strip() for row in rows]

        # Noise that the rows of a batch share would not average out over the questions.
        batches = sampling.greedy or engine.samples_rows_apart
        lengths = [len(question.prompt) for question in self.questions]
        return in_batches(answer, self.questions, lengths, batch_size if batches else 1, dp_size)

    def scores(self, predictions: Sequence[str]) -> dict[str, float]:
        return mean_scores(predictions, [question.answers for question in self.questions], self.settings.metrics)

    def save(self, predictions: Sequence[str], path: Path) -> None:
        rows = (
            {"prediction": text, "target": answers[0] if len(answers) == 1 else answers, "index": number}
            for text, (number, _, answers) in zip(predictions, self.questions, strict=True)
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        write_lines(path, rows)


def qa_dataset(
    name: str,
    records: Iterable[tuple[str, Record]],
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    settings: EvalConfig,
    limits: Limits,
    seed: int,
    parse_special: bool,
) -> QADataset:
    """A record's question is all that comes before its first reply with a loss. The limits are on that prompt."""
    if tokenizer.chat_template is None:
        log.info("The tokenizer has no chat template, so prompts go in as they are")
        tokenizer = with_chat_template(tokenizer, "no")
    config = checkpoint.config
    stops = Stops.of_model(config, tokenizer, chat=True)
    sampling = Sampling(temperature=settings.temperature, top_p=settings.top_p, seed=seed)
    generation = GenerationConfig.with_defaults(
        checkpoint.generation, settings.max_new_tokens, sampling, settings.do_sample, stops
    )
    if settings.max_length is None and config.position_limit is not None:
        limits = limits._replace(most=min(limits.most, config.position_limit - generation.max_new_tokens))

    questions, too_short, too_long = [], 0, 0
    for number, (place, record) in enumerate(islice(records, settings.max_samples)):
        with naming_place(place):
            if not isinstance(record, Conversation):
                raise DataError("the record asks no question, so it suits only the method perplexity.")
            if settings.metrics and not record.answers:
                raise DataError('the record has no reply or "answers" to score against. Add one, or use no metric.')
            prompt = tokenizer.encode_chat(record.question, tools=record.tools, parse_special=parse_special)
        too_short += len(prompt) < limits.least
        too_long += len(prompt) >= limits.least and len(prompt) > limits.most
        if limits.least <= len(prompt) <= limits.most:
            questions.append(Question(number, prompt, record.answers))
    counts = Counts(len(questions) + too_short + too_long, len(questions), too_short, too_long)
    counts.report(f"Questions of {name}", limits)
    meta_model(config).check_length(max(len(question.prompt) for question in questions), generation.max_new_tokens)
    mean_scores([""], [[""]], settings.metrics)  # a missing package should not wait for the predictions
    return QADataset(questions, counts, settings, generation, tokenizer)


def result_name(data: Sequence[str]) -> str:
    """`questions.json` gives `questions.result.jsonl`."""
    named = len(data) == 1 and Path(data[0]).expanduser().exists()
    return f"{Path(uncompressed_name(Path(data[0]).resolve())).stem if named else 'eval'}.result.jsonl"
