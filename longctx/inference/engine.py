"""What an engine does, and the settings that all of them take."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt, model_validator

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.config.settings import Settings
from longctx.data.samples import Sample
from longctx.inference.stopping import Stops
from longctx.runtime.sampling import Sampling
from longctx.system.hardware import pick_device
from longctx.tasks.selection import select

SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "repetition_penalty")  # of a model's generation settings
_NEW_TOKENS = 64
# transformers' settings that change which token is chosen and that we lack, each with the value that turns it off.
_NOT_APPLIED = {
    **dict.fromkeys(("min_p", "top_h", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
}


class EngineConfig(Settings):
    engine: Literal["longctx", "vllm"] = "longctx"
    device: str = "auto"
    fast: bool = False
    world_size: PositiveInt = 1  # ranks that split the model
    devices: PositiveInt = 1  # ranks that each hold all of it
    vllm_mem: Annotated[float, Field(gt=0, le=1)] | None = None
    vllm_len: PositiveInt | None = None
    vllm_disable_ar: bool = False

    @model_validator(mode="after")
    def _settings_suit_the_engine(self) -> Self:
        if self.engine != "vllm" and (self.vllm_mem or self.vllm_len or self.vllm_disable_ar):
            raise ValueError("--vllm-mem, --vllm-len and --vllm-disable-ar do nothing without --engine vllm.")
        if self.engine == "vllm" and (self.devices > 1 or self.device not in ("auto", "cuda")):
            raise ValueError("vLLM places itself. Drop --device and --devices, and use --world-size for several GPUs.")
        if self.engine == "vllm" and self.fast:
            raise ValueError("--fast has settings for longctx's own engine. Drop it, or --engine vllm.")
        return self

    def select(self, checkpoint: str | None, overrides: Sequence[str]) -> Checkpoint:
        """The model that the command names, as this engine will run it."""
        return select(checkpoint, overrides, fast=self.fast, device=self.device, world_size=self.world_size)

    @property
    def tokens_per_batch(self) -> int:
        """Enough to keep the device busy while it scores. vLLM makes its own batches of what it is given."""
        if self.engine == "vllm":
            return 2**19
        return 2**11 if pick_device(self.device).type == "cpu" else 2**14


class GenerationConfig(NamedTuple):
    max_new_tokens: int
    sampling: Sampling
    stops: Stops

    @classmethod
    def with_defaults(
        cls,
        published: Mapping[str, Any],
        max_new_tokens: int | None,
        sampling: Sampling,
        do_sample: bool | None,
        stops: Stops,
    ) -> Self:
        """Fill what was left open from the model's generation settings. Its sampling is used only on request."""
        if do_sample:
            if lacking := [name for name, off in _NOT_APPLIED.items() if published.get(name) not in (None, off, [])]:
                warnings.warn(f"The model's generation settings {', '.join(lacking)} are not applied.", stacklevel=1)
            own = {name: published.get(name) or None for name in SAMPLING_FIELDS}
            given = {name: value for name, value in sampling if value is not None}
            sampling = Sampling.parse(own | {"temperature": own["temperature"] or 1.0} | given)
        elif do_sample is not None:
            sampling = Sampling(seed=sampling.seed)
        length = (published.get("max_new_tokens") or _NEW_TOKENS) if max_new_tokens is None else max_new_tokens
        return cls(length, sampling, stops)


class Engine(Protocol):
    dtype: str  # of the arithmetic
    approximations: list[str]  # of the model as it runs
    samples_rows_apart: bool  # or else the rows of a batch share their noise

    def stream(
        self, prompts: Sequence[list[int]], config: GenerationConfig, progress: Callable[[int], object] | None = None
    ) -> Iterator[Sequence[int]]:
        """Yield the next token of each prompt, step by step. The caller ignores a row once that has stopped."""

    def losses(self, samples: Sequence[Sample]) -> list[NDArray[np.float64]]:
        """The cross-entropy at each position, with 0 where there is no target."""
