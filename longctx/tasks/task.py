"""The interface of a task. `plan` and `train` ask the same one, so they agree on the model."""

import logging
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import ClassVar, NamedTuple

from longctx.checkpoints.adapter import new_adapter
from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.peft_folder import peft_names
from longctx.checkpoints.peft_keys import check_exportable
from longctx.checkpoints.runs import keep
from longctx.checkpoints.untrained import untrained
from longctx.config.compose import recompose
from longctx.config.overrides import Override, merged
from longctx.config.schema import Experiment, LoraConfig
from longctx.data.batches import Order, shuffled
from longctx.data.corpus import Corpus
from longctx.data.corpus_tokenizer import DEFAULT_PIECES, tokenizer_for
from longctx.data.record_corpus import corpus_for
from longctx.data.retrieval import check_room
from longctx.errors import ConfigError, DataError
from longctx.loading.sources import lasting_name, open_with, peek_config
from longctx.models.base import LanguageModel
from longctx.models.config import ModelConfig
from longctx.models.lora import check_extra_params, import_peft
from longctx.models.registry import meta_model, parse_model_config
from longctx.models.sparse.config import without_routers
from longctx.models.vocabulary import fit_to_tokenizer
from longctx.tasks.layout import check_layout
from longctx.tokenizers import Tokenizer

log = logging.getLogger(__name__)


class Stage(NamedTuple):
    """A part of a run with its own settings, optimizer and schedule. Steps count on through all stages."""

    task: "Task"
    steps: range
    has_own_recipe: bool = False  # its optimizer is not the one that the user has set

    @property
    def experiment(self) -> Experiment:
        return self.task.experiment


class Task:
    """Next-token training of every weight. A subclass overrides what differs."""

    tunes: ClassVar = False  # whether it adapts a trained model to new data
    benchmarks: ClassVar[tuple[str, ...]] = ()  # those of `longctx bench` that can time it
    with_frozen_base: ClassVar[dict[str, str] | None] = None  # the overrides that train an adapter in its place

    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.name = experiment, experiment.task.name
        self.check_settings()

    # What learns.

    @property
    def adapter(self) -> LoraConfig | None:
        """The adapter that the task trains. A checkpoint then holds only what learns, and names its base."""
        return None

    def trains(self, parameter: str) -> bool:
        """Whether the model's own parameter of this name learns."""
        return True

    def trained_parameters(self, model: LanguageModel) -> list[str]:
        """The names of the model's own parameters that learn. A tied matrix does if either of its names is chosen."""
        chosen = {each for name, each in model.named_parameters(remove_duplicate=False) if self.trains(name)}
        names = [name for name, parameter in model.named_parameters() if parameter in chosen]
        if self.adapter is not None:
            check_extra_params(model, self.adapter, names)
        return names

    def stages(self) -> list[Stage]:
        """One stage for each of the experiment's `stages` that gets a step, or one for the whole run."""
        experiment, stages = self.experiment, []
        shares = [0, *accumulate(stage.share for stage in experiment.stages)]
        edges = [round(experiment.trainer.max_steps * share / (shares[-1] or 1)) for share in shares]
        theta = None  # unlike the other settings, it is the model's, and stays as the last stage left it
        for stage, (start, stop) in zip(experiment.stages, pairwise(edges), strict=True):
            theta = stage.rope_theta or theta
            given = dict(stage) | {"rope_theta": theta}
            changes = [Override(key, given[name]) for name, key in stage.KEYS.items() if given[name] is not None]
            if start < stop:
                stages.append(Stage(type(self)(recompose(experiment, changes)), range(start, stop)))
        return stages or [Stage(self, range(experiment.trainer.max_steps))]

    @property
    def last_step(self) -> int:
        """The step at which this command ends: the last stage's last, or `trainer.stop_at`."""
        last = self.stages()[-1].steps.stop
        return min(last, self.experiment.trainer.stop_at or last)

    @property
    def only_evaluates(self) -> bool:
        return self.tunes and self.experiment.data.path is None and self.experiment.data.val_path is not None

    # The model.

    def starting_config(self, source: ModelConfig | None) -> ModelConfig:
        """The experiment's model settings on top of `source`, the config of its checkpoint if it names one."""
        experiment = self.experiment
        if source is not None:
            return parse_model_config(merged(source.to_dict(), experiment.model)).in_place_of(source)
        config = parse_model_config(experiment.model)
        return without_routers(config.with_defaults(max_position_embeddings=experiment.longest_seq_len))

    def trained_config(self, config: ModelConfig) -> ModelConfig:
        """The config of the model in training. Routers would not fit the new weights, so they are left behind."""
        return without_routers(config)

    def planned_config(self) -> ModelConfig:
        """`trained_config` with its sizes settled, without downloading weights or training a tokenizer."""
        source, tokenizer = self.experiment.checkpoint, self.experiment.tokenizer
        config = self.trained_config(self.starting_config(None if source is None else peek_config(source)))
        size = config.vocab_size or tokenizer.vocab_size
        if size is None and tokenizer.path is not None:
            size = tokenizer_for(tokenizer, self.experiment.data).vocab_size
        return config.with_defaults(vocab_size=size or DEFAULT_PIECES)

    def starting_point(self, tokenizer: Tokenizer | None = None) -> Checkpoint:
        """The experiment's `checkpoint`, or its preset with seeded random weights."""
        experiment = self.experiment
        if experiment.checkpoint is None:
            config = self.starting_config(None)
            tokenizer = tokenizer or tokenizer_for(experiment.tokenizer, experiment.data)
            return untrained(fit_to_tokenizer(config, tokenizer), experiment.seed, tokenizer)
        overrides = [] if experiment.tokenizer.path is None else [f"tokenizer.path={experiment.tokenizer.path}"]
        start = open_with(experiment.checkpoint, overrides)
        if start.adapter is not None and start.config.is_quantized:
            log.warning(
                "This starts from the adapter and its rounded base. For the exact base, "
                "first convert %s with model.quantization=none.",
                start.name,
            )
        start = start.merged()
        return start.with_config(self.starting_config(start.config))

    def begin_stage(self, start: Checkpoint, corpus: Corpus) -> Checkpoint:
        """The model at the first step of a stage, from the starting point or from the stage before."""
        experiment = self.experiment
        if start.config.decodes_sparsely:
            log.warning("The routers of %s are left behind: they would not fit what this run trains.", start.name)
        start = start.with_config(self.trained_config(start.config))
        if experiment.stages and "rope_theta" in experiment.model:
            start = start.with_settings({"rope_theta": experiment.model["rope_theta"]})
        start = start.with_settings(start.config.after_training_at(min(experiment.data.seq_len, corpus.longest + 1)))
        if self.adapter is not None and start.adapter is None:
            keep(Path(start.name))
        return self.with_adapter(start)

    def with_adapter(self, base: Checkpoint) -> Checkpoint:
        """`base` with the task's adapter on it, if the task has one. The adapter can find its base again."""
        if self.adapter is None:
            return base
        if (adapter := base.adapter) is None:  # a later stage goes on with that of the stage before
            model = meta_model(base.config)
            trained = self.trained_parameters(model)
            adapter = new_adapter(model, self.adapter, trained, lasting_name(base.name), self.experiment.seed)
            check_exportable(adapter, peft_names(base.config))
        before = peek_config(adapter.base).stored()
        changed = tuple(name for name, value in base.config.stored().items() if value != before[name])
        return replace(base, adapter=replace(adapter, changed=changed))

    def validated_config(self, config: ModelConfig) -> ModelConfig:
        """The config under which a run validates."""
        return config

    # The data.

    def shortest_sample(self, config: ModelConfig) -> int:
        """The fewest tokens from which the task learns anything."""
        return 0

    def open_corpus(self, config: ModelConfig, tokenizer: Tokenizer) -> Corpus:
        return corpus_for(self.experiment, tokenizer, self.shortest_sample(config), prefer_records=self.tunes)

    def sample_order(self, config: ModelConfig, corpus: Corpus) -> Order:
        return shuffled(corpus, self.experiment.seed)

    # The checks, in the order in which a run can make them. All come before it has a folder.

    def check_settings(self) -> None:
        settings = self.experiment.task
        if self.name != "beacon" and (changed := settings.beacon.changed()):
            raise ConfigError(f"task.beacon.{changed[0]} is set, but this run trains no beacons. Use task=beacon.")
        if self.adapter is None and (changed := settings.lora.changed()):
            raise ConfigError(f"task.lora.{changed[0]} is set, but this run trains no adapter. Use task=lora.")

    def check_new_run(self) -> None:
        experiment, stages = self.experiment, self.stages()
        if self.tunes and experiment.checkpoint is None:
            raise ConfigError(f"task={self.name} needs a trained model. Name it with checkpoint=MODEL.")
        for stage in stages:
            stage.task.check_model(stage.task.planned_config())
        lengths = {stage.experiment.data.seq_len for stage in stages}
        if missed := [stage.seq_len for stage in experiment.stages if stage.seq_len not in lengths]:
            steps = experiment.trainer.max_steps
            log.warning("trainer.max_steps=%d leaves no step for the stages of %s tokens.", steps, missed)

    def check_quantization(self, config: ModelConfig) -> None:
        if config.is_quantized and self.adapter is None:
            raise ConfigError("Quantized weights cannot learn. Use task=lora, or set model.quantization=none.")

    def check_model(self, config: ModelConfig) -> None:
        config.check_trainable()
        check_layout(config, self.experiment)
        self.check_quantization(config)
        self.trained_parameters(meta_model(config))
        for name in ("compute_dtype",) if self.adapter else ("dtype", "compute_dtype"):
            if getattr(config, name) not in ("auto", "fp32"):
                raise ConfigError(
                    f"model.{name}={getattr(config, name)} cannot train: small updates would round away. "
                    "Use trainer.precision=bf16, which keeps fp32 weights."
                )

    def check_data(self, start: Checkpoint, corpus: Corpus) -> None:
        stages = self.stages()
        if stages[-1].task.name != "routers" and self.experiment.task.routers.changed():
            raise ConfigError(
                "task.routers.* is set, but this run trains no routers. Use task=routers or model=sparse_opt."
            )
        self.sample_order(start.config, corpus)
        if self.experiment.data.retrieval.share:
            for stage in stages:
                check_room(stage.experiment.data, corpus.tokenizer)
        if (limit := start.config.position_limit) is not None and corpus.longest > limit:
            raise DataError(
                f"A sample has {corpus.longest:,} tokens, and the model a table of {limit:,} positions. "
                "Cut ready input_ids to that, and lower eval.max_length."
            )
        if self.adapter is not None:
            self.with_adapter(start)
            import_peft(start.config)
