"""Every setting of an experiment, except the model's: each family has its own schema. See docs/configuration.md."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import yaml
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from longctx.config.arithmetic import ceil_div
from longctx.config.mesh import Mesh
from longctx.config.settings import Settings

Fraction = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
_OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Paths = Annotated[list[str], _OneOrMore]
Names = Annotated[list[str], _OneOrMore]
Metric = Literal["rouge", "f1"]
ChatTemplate = Literal["hf", "no", "mistral", "llama-2", "llama-3", "qwen"]
TARGET = "_target_"
_ROOT_PREFIX = "long-llm:"
_OF_GENERATION = ("metrics", "max_new_tokens", "do_sample", "temperature", "top_p")


def under_root(paths: list[str], root: str | None) -> list[str]:
    """`long-llm:x` is x in the data root, as in the Activation Beacon authors' scripts."""
    folder = Path(root or os.environ.get("LONGCTX_DATA_ROOT") or "/data/long-llm")
    return [
        str(folder / path.removeprefix(_ROOT_PREFIX).lstrip("/")) if path.startswith(_ROOT_PREFIX) else path
        for path in paths
    ]


class RetrievalConfig(Settings):
    share: Share = 0.0  # of the samples
    needles: Annotated[int, Field(ge=1, le=32)] = 1  # the most in a sample
    kind: Literal["needle", "recall"] = "needle"  # recall hides as many as fit, under random names, and asks for all
    lookalikes: Share = 0.0  # of a recall sample's needles: those resemble another, or bring a decoy


class DataConfig(Settings):
    root: str | None = None  # of paths that start with long-llm:
    path: Paths | None = None  # files, folders or globs; None is the Python standard library
    val_path: Paths | None = None  # None holds out the end of the training text
    val_fraction: Fraction = 0.02
    val_max_tokens: PositiveInt = 65_536
    text_field: str | None = None
    seq_len: PositiveInt = 256
    global_batch_size: PositiveInt = 8
    micro_batch_size: PositiveInt | None = None  # None is a rank's whole share of the batch
    samples: Literal["auto", "stream", "records"] = "auto"  # auto is records where a model is tuned on JSON
    min_length: NonNegativeInt = 0  # records
    chat_template: ChatTemplate = "hf"
    padding_side: Literal["right", "left"] = "right"
    packing: bool = True
    separate_documents: bool = False
    retrieval: RetrievalConfig = RetrievalConfig()
    cache_dir: str | None = None

    def micro_batch(self, replicas: int = 1) -> int:
        """Sequences in one forward pass, when `replicas` ranks share each batch."""
        share = self.global_batch_size // replicas
        return min(self.micro_batch_size or share, share)

    def micro_batches_per_step(self, replicas: int = 1) -> int:
        return ceil_div(self.global_batch_size // replicas, self.micro_batch(replicas))

    @field_validator("path", "val_path")
    @classmethod
    def _under_the_root(cls, paths: list[str] | None, info: ValidationInfo) -> list[str] | None:
        return paths and under_root(paths, info.data.get("root"))


class EvalConfig(Settings):
    """How records are evaluated. The limits are on a whole sample or, under generation, on its prompt."""

    method: Literal["perplexity", "generation"] = "perplexity"
    min_length: NonNegativeInt = 0
    max_length: PositiveInt | None = None  # None is data.seq_len
    max_samples: PositiveInt | None = None  # the first records, before the limits apply
    batch_size: PositiveInt | None = None  # None is the micro-batch
    log_path: str | None = None

    metrics: Annotated[list[Metric], _OneOrMore] = Field(["rouge", "f1"])
    max_new_tokens: PositiveInt | None = None  # None is the model's own setting, or 64
    do_sample: bool | None = None  # None samples if one of the next two is given
    temperature: NonNegativeFloat | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None

    @model_validator(mode="after")
    def _settings_suit_the_method(self) -> Self:
        decoding = [name for name in self.changed() if name in _OF_GENERATION]
        if decoding and self.method != "generation":
            raise ValueError(f"eval.{decoding[0]} does nothing unless eval.method=generation. Set that, or drop it.")
        return self


class TokenizerConfig(Settings):
    path: str | None = None  # a file, a folder or a name; None trains a SentencePiece model on the data
    vocab_size: PositiveInt | None = None  # pieces to train, or a given tokenizer's size, to spare `plan` a download
    pad_to_multiple: PositiveInt = 8  # tiktoken only
    parse_special: bool = False


class RouterTraining(Settings):
    target_recall: Annotated[float, Field(gt=0, le=1)] = 0.995  # k is the least that reaches it on the held-out text
    batch_sizes: tuple[PositiveInt, ...] = (1, 2, 4, 8, 16)
    steps: PositiveInt | None = None  # after pretraining a sparse model; None is half of trainer.max_steps, up to 1,000


class LoraConfig(Settings):
    rank: PositiveInt = 32
    alpha: PositiveFloat = 16.0
    dropout: Fraction = 0.0
    targets: Annotated[Names, Field(min_length=1)] | None = None  # None is the projections of attention
    extra_params: Names = Field([])  # endings of the names of modules that are trained in full

    def trains_in_full(self, parameter: str) -> bool:
        return any(f"{ending}." in parameter for ending in self.extra_params)


class BeaconTraining(Settings):
    base: Literal["frozen", "trained", "lora"] = "frozen"  # what becomes of the other parameters
    eval_ratio: Annotated[list[NonNegativeInt], _OneOrMore, Field(min_length=1)] | None = None  # None is the training's
    eval_ratio_mix: str | None = None
    group_by_stride: Literal["strict", "relaxed"] | None = None
    sort_by_stride: Literal["ascend", "descend"] | None = None  # groups too; relaxed, unless told


class TaskConfig(Settings):
    name: Literal["pretrain", "finetune", "lora", "beacon", "routers"] = "pretrain"
    routers: RouterTraining = RouterTraining()
    lora: LoraConfig = LoraConfig()
    beacon: BeaconTraining = BeaconTraining()


class OptimConfig(Settings):
    name: Literal["adamw", "muon"] = "adamw"  # muon is for the layers' matrices, and leaves the rest to AdamW
    lr: PositiveFloat = 3e-4
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.1
    clip_norm: NonNegativeFloat | None = 1.0
    momentum: Fraction = 0.95  # Muon's
    schedule: Literal["cosine", "polynomial", "constant", "wsd"] = "cosine"
    warmup_steps: NonNegativeInt = 50
    decay_steps: PositiveInt | None = None  # None is trainer.max_steps
    final_lr_ratio: Share = 0.1
    power: PositiveFloat = 1.0
    decay_share: Annotated[float, Field(gt=0, le=1)] = 0.2  # of the steps after the warm-up, under wsd

    @model_validator(mode="after")
    def _settings_are_used(self) -> Self:
        needs = {"power": ("schedule", "polynomial"), "decay_share": ("schedule", "wsd"), "momentum": ("name", "muon")}
        for name, (other, value) in needs.items():
            if name in self.changed() and getattr(self, other) != value:
                raise ValueError(
                    f"optim.{name}={getattr(self, name):g} does nothing unless optim.{other}={value}. Set that."
                )
        return self


class StrategyConfig(Settings):
    name: Literal["single", "ddp", "fsdp", "tp", "fsdp_tp", "cp"] = "single"
    tensor_parallel: PositiveInt | None = None  # None is all ranks under tp, 2 under fsdp_tp, and otherwise 1
    context_parallel: PositiveInt | None = None  # None is all remaining ranks under cp, and otherwise 1


class TrainerConfig(Settings):
    max_steps: PositiveInt = 500
    stop_at: PositiveInt | None = None  # pauses at this step, with the schedule of the whole run
    max_minutes: PositiveFloat | None = None  # pauses likewise
    save_every: PositiveInt = 250
    keep_last: PositiveInt = 3
    val_every: PositiveInt = 250
    log_every: PositiveInt = 10
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    devices: PositiveInt | None = None  # ranks on a node; None is the fewest that the strategy makes sense on
    num_nodes: PositiveInt = 1
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    compile: bool = False  # each layer goes through torch.compile
    timeout_minutes: Annotated[float, Field(gt=0, le=10**6)] = 30  # that a rank waits for the others
    check_memory: bool = True
    check_disk: bool = True


def _secrets(values: dict[str, Any]) -> Iterator[str]:
    """The keys that look like credentials, or hold a URL with one."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from (f"{name}.{inner}" for inner in _secrets(value))
        elif re.search("(?i)(key|token|secret|password)$", name) or re.search("://[^/]*@", str(value)):
            yield name


def _constructor_arguments(args: dict[str, Any], section: str) -> dict[str, Any]:
    """Refuse secrets, and convert what looks like a number or a boolean, since no schema knows these types."""
    if secrets := list(_secrets(args)):
        raise ValueError(
            f"{section}.{secrets[0]} would be stored in the run's config.yaml. "
            "Give it in its library's environment variable instead."
        )
    plain = r"true|false|-?\d+(\.\d+)?"
    return {
        name: yaml.safe_load(value) if isinstance(value, str) and re.fullmatch(plain, value) else value
        for name, value in args.items()
    }


class LoggerConfig(Settings):
    name: str = "none"  # or a Lightning logger, as in csv, WandbLogger or my.package.MyLogger
    args: dict[str, Any] = Field({})  # for its constructor

    @model_validator(mode="after")
    def _args_are_used(self) -> Self:
        if self.args and self.name == "none":
            raise ValueError(f"logger.args.{min(self.args)} does nothing without a logger. Name one, as in logger=csv.")
        return self

    @model_validator(mode="before")
    @classmethod
    def _from_target(cls, values: Any) -> Any:
        """Hydra's spelling: the class in `_target_`, with its arguments beside it."""
        if not isinstance(values, dict) or TARGET not in values:
            return values
        arguments = {name: value for name, value in values.items() if name not in (TARGET, "args")}
        if arguments.get("name") == "none":  # the default preset's
            del arguments["name"]
        return {"name": values[TARGET], "args": arguments | values.get("args", {})}

    @field_validator("args")
    @classmethod
    def _typed_and_not_secret(cls, args: dict[str, Any]) -> dict[str, Any]:
        return _constructor_arguments(args, "logger.args")


class LengthStage(Settings):
    """One stage of a run that grows in length. A setting that is left open is the experiment's own."""

    # The setting that each one stands in for.
    KEYS: ClassVar = {
        **{name: f"data.{name}" for name in ("seq_len", "global_batch_size", "micro_batch_size")},
        **{name: f"optim.{name}" for name in ("lr", "warmup_steps", "final_lr_ratio")},
        "retrieval_share": "data.retrieval.share",
        "rope_theta": "model.rope_theta",
    }

    share: PositiveFloat = 1.0  # of trainer.max_steps, as a weight among the stages
    seq_len: PositiveInt
    global_batch_size: PositiveInt | None = None
    micro_batch_size: PositiveInt | None = None
    rope_theta: PositiveFloat | None = None
    lr: PositiveFloat | None = None
    warmup_steps: NonNegativeInt | None = None
    final_lr_ratio: Share | None = None  # 1 holds the rate to the end of the stage
    retrieval_share: Share | None = None


class Experiment(Settings):
    model: dict[str, Any]
    checkpoint: str | None = None
    seed: Seed = 0
    run_dir: str | None = None
    task: TaskConfig = TaskConfig()
    data: DataConfig = DataConfig()
    eval: EvalConfig = EvalConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    optim: OptimConfig = OptimConfig()
    strategy: StrategyConfig = StrategyConfig()
    trainer: TrainerConfig = TrainerConfig()
    logger: LoggerConfig = LoggerConfig()
    callbacks: dict[str, dict[str, Any]] = Field({})  # Lightning's, by any name, each with its `_target_`
    stages: tuple[LengthStage, ...] = ()

    @field_validator("callbacks")
    @classmethod
    def _callbacks_have_targets(cls, callbacks: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        for name, config in callbacks.items():
            if not isinstance(config.get(TARGET), str):
                raise ValueError(f"callbacks.{name} has no {TARGET}. Give the import path of its class there.")
        return {name: _constructor_arguments(config, f"callbacks.{name}") for name, config in callbacks.items()}

    @property
    def inputs(self) -> list[str | None]:
        """The paths that the experiment reads."""
        return [self.checkpoint, self.tokenizer.path, *(self.data.path or ()), *(self.data.val_path or ())]

    def anchored(self) -> Self:
        """The experiment with absolute paths, so that the run resumes from any directory."""

        def absolute(path: str | None) -> str | None:
            return path and str(Path(path).expanduser().absolute())

        data = self.data
        paths = {name: given and list(map(absolute, given)) for name, given in data if name in ("path", "val_path")}
        return self.replace(
            data=data.replace(**paths, cache_dir=absolute(data.cache_dir)),
            eval=self.eval.replace(log_path=absolute(self.eval.log_path)),
        )

    @property
    def longest_seq_len(self) -> int:
        return max((stage.seq_len for stage in self.stages), default=self.data.seq_len)

    @property
    def eval_batch_size(self) -> int:
        return self.eval.batch_size or self.data.micro_batch(self.mesh.dp_size)

    @property
    def devices(self) -> int:
        name, split = self.strategy.name, (self.strategy.tensor_parallel or 1) * (self.strategy.context_parallel or 1)
        fewest = 1 if name == "single" else 2 * max(split, 2) if name == "fsdp_tp" else max(split, 2)
        return self.trainer.devices or ceil_div(fewest, self.trainer.num_nodes)

    @property
    def mesh(self) -> Mesh:
        strategy, ranks = self.strategy, self.devices * self.trainer.num_nodes
        rest = max(ranks // (strategy.context_parallel or 1), 1)
        tensor = strategy.tensor_parallel or {"tp": rest, "fsdp_tp": min(rest, 2)}.get(strategy.name, 1)
        context = strategy.context_parallel or (max(ranks // tensor, 1) if strategy.name == "cp" else 1)
        return Mesh(ranks // (context * tensor), context, tensor, replicated=strategy.name == "ddp")

    @model_validator(mode="after")
    def _ranks_suit_the_strategy(self) -> Self:
        name, mesh, ranks = self.strategy.name, self.mesh, self.devices * self.trainer.num_nodes
        if name == "single" and ranks > 1:
            raise ValueError(f"strategy=single uses one device, not {ranks}. Choose ddp, fsdp, tp, fsdp_tp or cp.")
        if name in ("single", "ddp") and mesh.tp_size * mesh.cp_size > 1:
            raise ValueError(f"strategy={name} splits neither layers nor sequences. Choose tp, fsdp_tp or cp.")
        if name not in ("single", "ddp") and self.trainer.precision == "fp16":
            raise ValueError(f"strategy={name} has no loss scaling, which fp16 needs. Use trainer.precision=bf16.")
        if mesh.cp_size > 1 and self.data.padding_side == "left":
            raise ValueError("Sequences that are split over ranks are padded on the right. Drop data.padding_side.")
        if mesh.ranks != ranks:
            raise ValueError(
                f"{ranks} ranks do not divide into groups of {mesh.tp_size} (strategy.tensor_parallel) x "
                f"{mesh.cp_size} (strategy.context_parallel). "
                f"Make trainer.devices a multiple of {mesh.tp_size * mesh.cp_size}."
            )
        if (batch := self.data.global_batch_size) % mesh.dp_size:
            raise ValueError(
                f"data.global_batch_size={batch} does not split over {mesh.dp_size} data-parallel ranks. "
                f"Try {batch + -batch % mesh.dp_size}."
            )
        return self
