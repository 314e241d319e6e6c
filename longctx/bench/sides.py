"""Who is compared with whom. Each side gets a checkpoint on disk, so like sides have the same weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.checkpoints.huggingface import write_hf
from longctx.checkpoints.native import write_native
from longctx.checkpoints.peft_folder import write_adapter
from longctx.checkpoints.untrained import untrained
from longctx.config.compose import compose
from longctx.config.overrides import flattened, only_in, parse_overrides
from longctx.conversion import save_checkpoint
from longctx.errors import ConfigError
from longctx.loading.sources import open_checkpoint
from longctx.models.config import ModelConfig
from longctx.models.llama.beacon_config import beacon_of
from longctx.models.llama.compression_config import compression_of
from longctx.models.registry import parse_model_config
from longctx.models.sparse.config import is_routable, sparse_of
from longctx.system.hardware import DTYPE_NAMES
from longctx.tasks import Task, task_for
from longctx.tasks.selection import select


@dataclass(frozen=True)
class Side:
    engine: str
    folder: Path
    config: ModelConfig
    weights: str  # the dtype that they are read in
    adapter: Path | None = None  # a new one, to train

    @property
    def overrides(self) -> tuple[str, ...]:
        settings = self.config.model_dump(include=set(self.config.RUNTIME_KEYS)) | {"dtype": self.weights}
        if is_routable(self.config) and not self.config.decodes_sparsely:
            settings["sparse"] = "null"
        adapter = () if self.adapter is None else (f"adapter.path={self.adapter}", "adapter.merge=false")
        return *(f"model.{name}={value}" for name, value in flattened(settings) if value is not None), *adapter


def benchmarked_task(work: str, overrides: Sequence[str]) -> tuple[Task, list[str]]:
    """The task that the overrides choose, and the rest of them."""
    parsed = parse_overrides(overrides)
    task = task_for(compose([override for override in parsed if override.section == "task"]))
    if work not in task.benchmarks:
        raise ConfigError(
            f"bench {work} cannot time task={task.name}. Only bench train takes a task: finetune or lora."
        )
    return task, [text for text, override in zip(overrides, parsed, strict=True) if override.section != "task"]


def benchmarked_model(checkpoint: str | None, overrides: Sequence[str], length: int) -> Checkpoint:
    if checkpoint is not None:
        return replace(select(checkpoint, overrides).merged(), open_tokenizer=lambda: None)
    parsed = parse_overrides(["model=yoco_bench", *overrides])
    only_in(["model", "tokenizer", "seed"], parsed, "a benchmark takes its sizes from --length and --batch-size")
    experiment = compose([*parsed, *parse_overrides([f"data.seq_len={length}"])])
    config = task_for(experiment).planned_config()
    config.check_decodable()  # a sparse model gets random routers, which take as long as trained ones
    return untrained(config, experiment.seed)


def write_sides(
    chosen: Checkpoint, work: str, device: torch.device, dtype: str, folder: Path, *, peer: bool
) -> list[Side]:
    """Write our side, our dense decoder if ours is sparse or transformers lacks it, and the peer."""
    dense = chosen.with_settings({"sparse": None}) if sparse_of(chosen.config) else chosen
    chosen = chosen if work == "decode" else dense
    stored = DTYPE_NAMES[chosen.dtype]
    weights = "fp32" if work == "train" else dtype

    def written(engine: str, checkpoint: Checkpoint, name: str) -> Side:
        write = write_hf if engine == "transformers" else write_native
        save_checkpoint(checkpoint, folder / name, force=False, write=write)
        return Side(engine, folder / name, checkpoint.config, weights)

    sides = [ours := written("longctx", chosen, "ours")]
    if work != "train" and device.type == "cpu" and stored != weights and not chosen.config.is_quantized:
        sides.insert(0, replace(ours, weights=stored))
    if chosen is not dense:
        sides, chosen = [*sides, *(replace(side, config=dense.config) for side in sides)], dense
    if not peer:
        return sides
    if compression_of(chosen.config):
        chosen = chosen.with_settings({"compression": None, "eviction": None})
    if beacon_of(chosen.config):
        chosen = chosen.with_settings({"beacon": None})
    if (shape := chosen.config.dense_counterpart()) is not None:
        runtime = {name: getattr(chosen.config, name) for name in ModelConfig.RUNTIME_KEYS}
        chosen = untrained(parse_model_config(shape | runtime), seed=0)
        if work == "train":  # tells the gain from our code apart from the gain from the architecture
            sides.append(written("longctx", chosen, "dense"))
    return [*sides, written("transformers", chosen, "peer")]


def with_adapters(sides: Sequence[Side], task: Task) -> list[Side]:
    """Give each side the task's adapter in peft's format. Like sides get the same one."""
    if task.adapter is None:
        return list(sides)
    adapted = [replace(side, adapter=side.folder.with_name(f"{side.folder.name}-adapter")) for side in sides]
    for side in adapted:
        assert side.adapter is not None
        side.adapter.mkdir()
        write_adapter(task.with_adapter(open_checkpoint(side.folder)), side.adapter)
    return adapted
