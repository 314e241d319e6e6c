"""Every setting of an experiment, except the model's: each family has its own schema. See docs/configuration.md."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from longctx.config.mesh import Mesh
from longctx.config.settings import Settings

Fraction = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Paths = Annotated[list[str], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]


class DataConfig(Settings):
    path: Paths | None = None  # files, folders or globs; None is the Python standard library
    val_path: Paths | None = None  # None holds out the end of the training text
    val_fraction: Fraction = 0.02
    val_max_tokens: PositiveInt = 65_536
    text_field: str | None = None
    seq_len: PositiveInt = 256
    global_batch_size: PositiveInt = 8
    micro_batch_size: PositiveInt | None = None  # None is a rank's whole share of the batch
    packing: bool = True
    separate_documents: bool = False
    cache_dir: str | None = None

    def micro_batch(self, replicas: int = 1) -> int:
        """Sequences in one forward pass, when `replicas` ranks share each batch."""
        share = self.global_batch_size // replicas
        return min(self.micro_batch_size or share, share)


class TokenizerConfig(Settings):
    path: str | None = None  # a file, a folder or a name; None trains a SentencePiece model on the data
    vocab_size: PositiveInt | None = None  # pieces to train, or a given tokenizer's size, to spare `plan` a download
    pad_to_multiple: PositiveInt = 8  # tiktoken only
    parse_special: bool = False


class RouterTraining(Settings):
    target_recall: Annotated[float, Field(gt=0, le=1)] = 0.995  # k is the least that reaches it on the held-out text
    batch_sizes: tuple[PositiveInt, ...] = (1, 2, 4, 8, 16)
    steps: PositiveInt | None = None  # after pretraining a sparse model; None is half of trainer.max_steps, up to 1,000


class TaskConfig(Settings):
    name: Literal["pretrain", "routers"] = "pretrain"
    routers: RouterTraining = RouterTraining()

    def trains(self, parameter: str) -> bool:
        """Whether the parameter of this name learns."""
        if self.name == "routers":
            return ".mlp_router." in parameter or ".mha_router.linear1." in parameter
        return True


class OptimConfig(Settings):
    lr: PositiveFloat = 3e-4
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.1
    clip_norm: NonNegativeFloat | None = 1.0
    schedule: Literal["cosine", "polynomial", "constant"] = "cosine"
    warmup_steps: NonNegativeInt = 50
    decay_steps: PositiveInt | None = None  # None is trainer.max_steps
    final_lr_ratio: Annotated[float, Field(ge=0, le=1)] = 0.1
    power: PositiveFloat = 1.0


class StrategyConfig(Settings):
    name: Literal["single", "ddp", "fsdp", "tp", "fsdp_tp", "cp"] = "single"
    tensor_parallel: PositiveInt | None = None  # None is all ranks under tp, 2 under fsdp_tp, and otherwise 1
    context_parallel: PositiveInt | None = None  # None is all remaining ranks under cp, and otherwise 1


class TrainerConfig(Settings):
    max_steps: PositiveInt = 400
    stop_at: PositiveInt | None = None  # pauses at this step, with the schedule of the whole run
    max_minutes: PositiveFloat | None = None  # pauses likewise
    save_every: PositiveInt = 200
    keep_last: PositiveInt = 3
    val_every: PositiveInt = 200
    log_every: PositiveInt = 10
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    devices: PositiveInt | None = None  # ranks on a node; None is the fewest that the strategy makes sense on
    num_nodes: PositiveInt = 1
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    compile: bool = False  # each layer goes through torch.compile
    check_memory: bool = True


class LoggerConfig(Settings):
    name: Literal["none", "tensorboard"] = "none"


class Experiment(Settings):
    model: dict[str, Any]
    checkpoint: str | None = None
    seed: Seed = 0
    run_dir: str | None = None
    task: TaskConfig = TaskConfig()
    data: DataConfig = DataConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    optim: OptimConfig = OptimConfig()
    strategy: StrategyConfig = StrategyConfig()
    trainer: TrainerConfig = TrainerConfig()
    logger: LoggerConfig = LoggerConfig()

    @property
    def inputs(self) -> list[str | None]:
        """The paths that the experiment reads."""
        return [self.checkpoint, self.tokenizer.path, *(self.data.path or ()), *(self.data.val_path or ())]

    @property
    def devices(self) -> int:
        name, split = self.strategy.name, (self.strategy.tensor_parallel or 1) * (self.strategy.context_parallel or 1)
        fewest = 1 if name == "single" else 2 * max(split, 2) if name == "fsdp_tp" else max(split, 2)
        return self.trainer.devices or -(-fewest // self.trainer.num_nodes)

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
        if name in ("single", "ddp") and mesh.tensor * mesh.context > 1:
            raise ValueError(f"strategy={name} splits neither layers nor sequences. Choose tp, fsdp_tp or cp.")
        if name not in ("single", "ddp") and self.trainer.precision == "fp16":
            raise ValueError(f"strategy={name} has no loss scaling, which fp16 needs. Use trainer.precision=bf16.")
        if name not in ("single", "ddp") and self.task.name == "routers":
            raise ValueError(f"task=routers keeps the frozen model whole. Use strategy=single or ddp, not {name}.")
        if mesh.ranks != ranks:
            raise ValueError(
                f"{ranks} ranks do not divide into groups of {mesh.tensor} (strategy.tensor_parallel) x {mesh.context} "
                f"(strategy.context_parallel). Make trainer.devices a multiple of {mesh.tensor * mesh.context}."
            )
        if (batch := self.data.global_batch_size) % mesh.data:
            raise ValueError(
                f"data.global_batch_size={batch} does not split over {mesh.data} data-parallel ranks. "
                f"Try {batch + -batch % mesh.data}."
            )
        return self
