"""The settings under `model.beacon`: the authors' options, without their prefix."""

import re
import warnings
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from longctx.config.schema import Seed
from longctx.config.settings import Settings
from longctx.errors import ConfigError
from longctx.models.config import ModelConfig

BEACON = "beacon_"  # in the name of every parameter that beacons add


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _known_mix(mix: str) -> str:
    if not re.fullmatch(r"step-random|instance-random|sequence|adapt-[0-9]+", mix):
        raise ValueError(
            f"Unknown ratio mix {mix}. Choose from: step-random, instance-random, sequence, "
            "or adapt-X, where X is the tokens to leave room for."
        )
    return mix


class BeaconConfig(Settings):
    FORM: ClassVar = ("pos", "attn", "attend_prev", "param")  # beacons know only the one that they were trained in

    window: Annotated[int, Field(gt=0, le=2**20)] = 1024  # a cache makes room for all of it
    stride: PositiveInt | None = None  # None is the window
    ratio: Annotated[tuple[NonNegativeInt, ...], BeforeValidator(_listed), Field(min_length=1)] = (2, 4, 8, 16, 32)
    ratio_mix: Annotated[str, AfterValidator(_known_mix)] = "step-random"
    pos: Literal["interleave", "append"] = "interleave"
    attn: Literal["full-coverage", "step-expansion", "segmentation"] = "full-coverage"
    attend_prev: bool = True
    param: Annotated[tuple[Literal["q", "k", "v", "o"], ...], BeforeValidator(_listed)] = ("q", "k", "v")
    embed_init: Literal["eos", "bos"] = "eos"
    sink_size: NonNegativeInt = 0
    parallel_window: PositiveInt = 1  # the fewest windows in each chunk of a prompt

    seed: Seed = 0  # of the random mixes, outside training
    trained_ratios: tuple[NonNegativeInt, ...] = ()
    authors_yarn: bool = False  # whether rope_method=yarn has the constants of the authors' code

    @property
    def step(self) -> int:
        return self.stride or self.window

    @property
    def interleaves(self) -> bool:
        return self.pos == "interleave"

    @property
    def ratios(self) -> list[int]:
        """Those that fit the stride. 0 is no compression."""
        return [ratio for ratio in self.ratio if ratio == 0 or self.step % ratio == 0]

    @property
    def headroom(self) -> int | None:
        """The X of adapt-X."""
        return int(self.ratio_mix.removeprefix("adapt-")) if self.ratio_mix.startswith("adapt-") else None

    def capacity(self, ratio: int, positions: int) -> int:
        """The raw tokens that fit in a model of so many positions."""
        return (positions - self.window) * ratio + self.window if ratio else positions

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        window, stride = self.window, self.step
        if stride > window:
            raise ValueError(
                f"model.beacon.stride={stride} is above the window of {window}, and would skip text. Lower it."
            )
        if self.interleaves and stride != window:
            raise ValueError(
                f"Interleaved beacons need a stride equal to the window, not {stride} and {window}. "
                "Set model.beacon.stride=null, or model.beacon.pos=append."
            )
        if self.interleaves and self.attn != "full-coverage":
            raise ValueError(f"model.beacon.attn={self.attn} is for appended beacons. Set model.beacon.pos=append.")
        if self.sink_size > window:
            raise ValueError(f"model.beacon.sink_size={self.sink_size} is above the window of {window}. Lower it.")
        check_ratios("model.beacon.ratio", self.ratio, stride)
        if misfits := [ratio for ratio in self.ratio if ratio not in self.ratios]:
            problem = f"model.beacon.ratio has {misfits}, by which the stride of {stride} does not divide."
            warnings.warn(f"{problem} Only {self.ratios} are used.", stacklevel=1)
        return self


def beacon_of(config: ModelConfig) -> BeaconConfig | None:
    return getattr(config, "beacon", None)


def with_beacons(config: ModelConfig) -> ModelConfig:
    if "beacon" not in type(config).model_fields:
        raise ConfigError(
            f"Beacons are for models like Llama, Mistral and Qwen2, and this is a {config.family} model. "
            "Choose one of those."
        )
    return config.replace(beacon=beacon_of(config) or BeaconConfig())


def check_ratios(key: str, ratios: Sequence[int], stride: int) -> None:
    """Refuse compression ratios of which none divides the stride."""
    if any(ratios) and all(stride % ratio for ratio in ratios if ratio):
        divisors = [n for n in range(1, min(stride, 128) + 1) if stride % n == 0]
        raise ConfigError(
            f"{key} has {[ratio for ratio in ratios if ratio]}, by which the stride of {stride} does not divide. "
            f"Try one of {divisors}."
        )
