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
from longctx.data.records import Record, Text
from longctx.errors import DataError
from longctx.evaluation.batching import in_batches
from longctx.evaluation.overlap import mean_scores
from longctx.evaluation.replies import count_unanswered
from longctx.files import write_lines
from longctx.files.text import uncompressed_name
from longctx.inference import Engine, GenerationConfig, Stops, TextGenerator
from longctx.models.registry import derived_seed, meta_model
from longctx.runtime.sampling import Sampling
from longctx.tokenizers import Tokenizer
from longctx.tokenizers.reasoning import answer_in, has_only_reasoning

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

    def replies(self, engine: Engine, batch_size: int, dp_size: int = 1) -> list[str]:
        """With their reasoning. Each of `dp_size` ranks that hold the whole model takes a share of the questions."""
        sampling, generator = self.generation.sampling, TextGenerator(engine, self.tokenizer)

        def answer(batch: list[Question]) -> list[str]:
            own = sampling.replace(seed=derived_seed(sampling.seed, batch[0].number))
            prompts = [question.prompt for question in batch]
            rows = generator.generate(prompts, self.generation._replace(sampling=own), mark_reasoning=True)
            return [row.text.strip() for row in rows]

        # Noise that the rows of a batch share would not average out over the questions.
        batches = sampling.greedy or engine.samples_rows_apart
        lengths = [len(question.prompt) for question in self.questions]
        return in_batches(answer, self.questions, lengths, batch_size if batches else 1, dp_size)

    def scores(self, replies: Sequence[str]) -> dict[str, float]:
        answers = [question.answers for question in self.questions]
        return mean_scores(list(map(answer_in, replies)), answers, self.settings.metrics)

    def count_unanswered(self, replies: Sequence[str], setting: str) -> int:
        """Count and name the replies that ended while thinking. `setting` is the one that gives them more tokens."""
        named = {f"index {question.number}": reply for question, reply in zip(self.questions, replies, strict=True)}
        return count_unanswered(named, f"Raise {setting}, which is {self.generation.max_new_tokens}.")

    def save(self, replies: Sequence[str], path: Path) -> None:
        def row(reply: str, question: Question) -> dict[str, object]:
            prediction, (number, _, answers) = answer_in(reply).strip(), question
            scored = {"prediction": prediction, "target": answers[0] if len(answers) == 1 else answers, "index": number}
            whole = {"reply": reply, "ended_while_thinking": has_only_reasoning(reply)}
            return scored | (whole if reply != prediction else {})

        path.parent.mkdir(parents=True, exist_ok=True)
        write_lines(path, map(row, replies, self.questions))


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

    questions, too_short, too_long, blank = [], 0, 0, 0
    for number, (place, record) in enumerate(islice(records, settings.max_samples)):
        if record == Text("") or (isinstance(record, Conversation) and settings.metrics and not record.answers):
            blank += 1
            continue
        with naming_place(place):
            if not isinstance(record, Conversation):
                raise DataError("the record asks no question, so it suits only the method perplexity.")
            prompt = tokenizer.encode_chat(record.question, tools=record.tools, parse_special=parse_special)
        too_short += len(prompt) < limits.least
        too_long += len(prompt) >= limits.least and len(prompt) > limits.most
        if limits.least <= len(prompt) <= limits.most:
            questions.append(Question(number, prompt, list(map(answer_in, record.answers))))
    counts = Counts(len(questions) + too_short + too_long + blank, len(questions), too_short, too_long, blank)
    if blank and blank == counts.records:
        raise DataError(f'No record of {name} has a reply or "answers" to score against. Add them, or use no metric.')
    counts.report(f"Questions of {name}", limits)
    meta_model(config).check_length(max(len(question.prompt) for question in questions), generation.max_new_tokens)
    mean_scores([""], [[""]], settings.metrics)  # a missing package should not wait for the predictions
    return QADataset(questions, counts, settings, generation, tokenizer)


def result_name(data: Sequence[str]) -> str:
    """`questions.json` gives `questions.result.jsonl`."""
    named = len(data) == 1 and Path(data[0]).expanduser().exists()
    return f"{Path(uncompressed_name(Path(data[0]).resolve())).stem if named else 'eval'}.result.jsonl"
