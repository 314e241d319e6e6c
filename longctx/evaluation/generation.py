"""`longctx eval generation`: a model's replies against known answers, or the perplexity of those answers."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.runs import run_of
from longctx.config.schema import DataConfig, EvalConfig
from longctx.data.chat_templates import with_chat_template
from longctx.data.record_corpus import first_records, whole_source
from longctx.data.record_samples import Concatenation, Counts, Limits, within_limits
from longctx.data.records import records_of
from longctx.data.sources import find_sources
from longctx.errors import ConfigError
from longctx.evaluation.held_out import held_out_file, warn_of_other_validation
from longctx.evaluation.metrics_log import append_metrics, check_log
from longctx.evaluation.qa import qa_dataset, result_name
from longctx.evaluation.record_losses import score_records
from longctx.files import check_new_file
from longctx.inference import EngineConfig, open_engine
from longctx.models.registry import meta_model
from longctx.sharding import ranks
from longctx.tasks import Task
from longctx.tokenizers import Tokenizer

log = logging.getLogger(__name__)

_VLLM_BATCH = 1024  # it makes its own batches of what it is given


@dataclass(frozen=True)
class Evaluated:
    metrics: dict[str, float]
    counts: dict[str, int]
    model: str
    data: list[str]
    approximations: list[str]
    predictions: Path | None = None
    ended_while_thinking: int | None = None  # of the replies, if any were generated


@dataclass(frozen=True)
class Compared:
    data: list[str]
    models: list[dict[str, Any]]


@dataclass(frozen=True)
class Evaluation:
    model: Checkpoint
    data: DataConfig  # of which `val_path` is evaluated
    settings: EvalConfig
    engine_config: EngineConfig
    seed: int = 0
    result_dir: Path | None = None
    force: bool = False
    parse_special: bool = False

    @classmethod
    def of(cls, task: Task, *, force: bool) -> "Evaluation":
        """What a run would measure, on the model that it would start from."""
        experiment = task.experiment
        if experiment.checkpoint is None:
            raise ConfigError("With data.val_path alone, train evaluates a model. Name it with checkpoint=MODEL.")
        log.info("There is no data.path, so nothing is trained")
        data, settings = experiment.data, experiment.eval
        saves = experiment.run_dir is not None and settings.method == "generation"
        if data.samples == "stream":
            raise ConfigError(
                "With data.val_path alone, train scores records. For a stream, use `longctx eval perplexity`."
            )
        model = task.starting_point()
        model = model.with_config(task.validated_config(model.config))
        if experiment.trainer.precision != "auto":
            model = model.with_settings({"compute_dtype": experiment.trainer.precision})
        return cls(
            model,
            data,
            settings.replace(max_length=settings.max_length or data.seq_len),
            EngineConfig(device=experiment.trainer.accelerator, devices=experiment.devices),
            experiment.seed,
            Path(str(experiment.run_dir)) if saves else None,
            force,
            experiment.tokenizer.parse_special,
        )

    @property
    def paths(self) -> list[str]:
        return self.data.val_path or [str(held_out_file(self.model.name, records=True))]

    def check(self) -> None:
        """Refuse files that could not be written, before any work."""
        check_log(self.settings.log_path)
        if (file := self._result_file) is not None:
            if self.settings.method != "generation":
                raise ConfigError("The method perplexity makes no predictions to save. Drop --result-dir.")
            file.parent.mkdir(parents=True, exist_ok=True)
            check_new_file(file, force=self.force)

    def run(self, limit_names: tuple[str, str] = ("eval.min_length", "eval.max_length")) -> Evaluated:
        settings, paths = self.settings, self.paths
        tokenizer = with_chat_template(self.model.tokenizer(), self.data.chat_template).with_fixed_date()
        self.check()
        spare = self.engine_config.engine == "vllm"  # it adds a token, even to score
        most = settings.max_length or (self.model.config.trained_length or sys.maxsize) - spare
        measure = self._generation if settings.method == "generation" else self._perplexity
        result = measure(paths, tokenizer, Limits(settings.min_length, most, *limit_names))
        if settings.log_path is not None and ranks.rank() == 0:
            options = {
                "checkpoint": result.model,
                "data": paths,
                "chat_template": self.data.chat_template,
                "seed": self.seed,
                "eval": settings.to_dict(),
                "model": self.model.config.to_dict(),
                **self.engine_config.to_dict(),
            }
            append_metrics(Path(settings.log_path), options, None, result.metrics)
        return result

    @property
    def _result_file(self) -> Path | None:
        return None if self.result_dir is None else self.result_dir.expanduser() / result_name(self.paths)

    @property
    def _batch_size(self) -> int:
        if self.engine_config.engine == "vllm":
            return self.settings.batch_size or _VLLM_BATCH
        return 1 if self.model.config.depends_on_call_length else self.settings.batch_size or 1

    def _generation(self, paths: Sequence[str], tokenizer: Tokenizer, limits: Limits) -> Evaluated:
        file = self._result_file
        records = chain.from_iterable(map(records_of, find_sources(paths, "valid")))
        qa = qa_dataset(
            ", ".join(paths), records, self.model, tokenizer, self.settings, limits, self.seed, self.parse_special
        )
        with open_engine(self.model, self.engine_config) as engine:
            replies = qa.replies(engine, self._batch_size, self.engine_config.devices)
        if file is not None and ranks.rank() == 0:
            qa.save(replies, file)
        from_flags = limits.most_name.startswith("--")
        unanswered = qa.count_unanswered(replies, "--max-new-tokens" if from_flags else "eval.max_new_tokens")
        scored = qa.scores(replies), _summed([qa.counts])
        return Evaluated(*scored, self.model.name, list(paths), engine.approximations, file, unanswered)

    def _perplexity(self, paths: Sequence[str], tokenizer: Tokenizer, limits: Limits) -> Evaluated:
        sources = find_sources(paths, "valid")
        parts = [whole_source(source, self.data, tokenizer, self.parse_special) for source in sources]
        kept, counts = [], []
        for source, cache, records in first_records(parts, self.settings.max_samples):
            samples, count = within_limits(cache, records, limits, tokenizer)
            count.report(source.name, limits)
            kept.append(samples)
            counts.append(count)
        every = Concatenation(kept)
        meta_model(self.model.config).check_length(int(every.lengths.max()) - 1)

        with open_engine(self.model, self.engine_config) as engine:
            scores = score_records(engine, every, self._batch_size, self.engine_config.devices)
        metrics = {"perplexity": scores.perplexity, "loss": scores.loss}
        counted = _summed(counts) | {"scored_tokens": scores.scored_tokens}
        return Evaluated(metrics, counted, self.model.name, list(paths), engine.approximations)


def run_each(evaluations: Sequence[Evaluation], limit_names: tuple[str, str]) -> Evaluated | Compared:
    """Several models answer the same records: by default, those that the first one's run held out."""
    first, *others = evaluations
    if not others:
        return first.run(limit_names)
    paths, prepared = first.paths, []
    if first.data.val_path is None:
        warn_of_other_validation([each.model.name for each in evaluations], lambda run: run.validation_records)
    for number, each in enumerate(evaluations, 1):
        run = run_of(Path(each.model.name))
        folder = each.result_dir and each.result_dir / f"{number}-{(run.folder if run else Path(each.model.name)).name}"
        prepared.append(replace(each, data=each.data.replace(val_path=paths), result_dir=folder))
        prepared[-1].check()  # a mistake in the last need not wait for the first
    results = [each.run(limit_names) for each in prepared]
    shown = ("ended_while_thinking", "approximations", "predictions")
    rows = [
        {"model": each.model, **each.metrics, **each.counts, **{name: getattr(each, name) for name in shown}}
        for each in results
    ]
    return Compared(paths, rows)


def _summed(counts: Sequence[Counts]) -> dict[str, int]:
    return {name: sum(getattr(each, name) for each in counts) for name in asdict(counts[0])}
