"""The settings that every family has."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, TypeAdapter, model_validator

from longctx.cache import CacheDtype
from longctx.config.settings import Settings
from longctx.errors import ConfigError
from longctx.kernels import Backend
from longctx.models.eviction.config import EvictionConfig

Dtype = Literal["auto", "fp32", "bf16", "fp16"]
# Even a meta model takes time for each layer, and the count may come from a stranger's file.
MAX_LAYERS = 1024


_NF4_ALIAS = "load_in_4_bit"


def resolve_aliases(values: Mapping[str, Any]) -> dict[str, Any]:
    """Spell `load_in_4_bit` as `quantization`."""
    values = dict(values)
    if _NF4_ALIAS not in values:
        return values
    given, named = values.pop(_NF4_ALIAS), values.get("quantization", "none")
    try:
        wanted = TypeAdapter(bool).validate_python(given)
    except ValueError:
        raise ConfigError(f"model.{_NF4_ALIAS}={given} is not valid: it is true or false.") from None
    if named in ("none", "nf4"):
        return values | {"quantization": "nf4" if wanted else "none"}
    if wanted:
        raise ConfigError(f"model.{_NF4_ALIAS}=true means model.quantization=nf4, not {named}. Drop one of them.")
    return values


class ModelConfig(Settings):
    # These say how to run a model, not what it is, so checkpoints leave them out.
    RUNTIME_KEYS: ClassVar = frozenset(
        {"backend", "autotune", "cuda_graph", "activation_checkpointing", "device_map"}
        | {
            "dtype",
            "compute_dtype",
            "cache_dtype",
            "quantization",
            "sparse_attention",
            "attention_threshold",
            "speculation",
            "eviction",
        }
    )

    # Parts of the names of parameters that a setting adds to the plain model, and that changing it takes away again.
    ADD_ONS: ClassVar[tuple[str, ...]] = ()

    family: str
    dim: PositiveInt
    n_layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)]
    vocab_size: PositiveInt | None = None  # None takes the tokenizer's
    max_position_embeddings: PositiveInt | None = None  # the trained length; None takes data.seq_len
    tie_embeddings: bool = False
    bos_token_id: NonNegativeInt | None = None
    eos_token_ids: tuple[NonNegativeInt, ...] = ()
    pad_token_id: NonNegativeInt | None = None

    backend: Backend = "auto"
    autotune: bool = False  # time the Triton kernels' stored configurations, rather than take the first
    cuda_graph: bool = False  # capture a decoding step on a GPU, and replay it for the next ones
    dtype: Dtype = "auto"  # of the weights; auto keeps a checkpoint's, and is fp32 for a new model
    compute_dtype: Dtype = "auto"  # of the arithmetic; auto is fp32 on a CPU, and the weights' on a GPU
    cache_dtype: CacheDtype = "auto"  # of the KV cache; auto is that of the arithmetic
    sparse_attention: bool = False  # with a cache, each query reads only some of its distant keys
    attention_threshold: Annotated[float, Field(ge=0, le=1)] = 5e-4  # the least weight of those; 0 is dense
    speculation: Literal["none", "ngram"] = "none"  # ngram drafts what followed the last tokens earlier in the text
    eviction: EvictionConfig | None = None  # with a cache, each head keeps only some of the tokens
    activation_checkpointing: bool = False
    quantization: Literal["none", "int8", "int4", "nf4"] = "none"  # the format of the frozen matrices
    device_map: Literal["none", "auto"] = "none"  # auto spreads the layers over the devices there are

    @model_validator(mode="before")
    @classmethod
    def _resolve_aliases(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return resolve_aliases(values)

    @model_validator(mode="after")
    def _speculation_fits(self) -> Self:
        if self.speculation != "none" and not self.can_speculate:
            raise ValueError(
                "model.speculation does not work with beacons, sparse decoding, a CUDA graph, or RoPE frequencies "
                "that follow a text's length. Set it to none."
            )
        return self

    @model_validator(mode="after")
    def _eviction_fits(self) -> Self:
        if (eviction := self.resolved_eviction) and (obstacle := self.obstacle_to(eviction)):
            raise ValueError(f"model.eviction does not work on this model: {obstacle}.")
        return self

    @classmethod
    def keys_below(cls, prefix: str = "") -> Iterator[str]:
        yield from (*super().keys_below(prefix), prefix + _NF4_ALIAS)

    @property
    def resolved_cache_dtype(self) -> CacheDtype:
        return self.cache_dtype

    @property
    def resolved_eviction(self) -> EvictionConfig | None:
        """The settings in force, with their method. None if nothing is evicted."""
        return self.eviction

    def obstacle_to(self, eviction: EvictionConfig) -> str:
        """Return why the model cannot evict so, and the way out, or else nothing."""
        return "it is for Llama-style models. Set it to null"

    @property
    def import_paths(self) -> dict[str, str]:
        """The classes of a user's own that it names, by setting."""
        path = self.eviction and self.eviction.import_path
        return {"model.eviction.method": path} if path else {}

    @property
    def approximates_in_a_cache(self) -> bool:
        """Whether a call with a cache gives other logits than one without."""
        return self.resolved_cache_dtype != "auto" or self.sparse_attention or self.resolved_eviction is not None

    def check_trainable(self) -> None:
        """Refuse a model that can only run."""

    @property
    def is_quantized(self) -> bool:
        return self.quantization != "none"

    @property
    def approximations(self) -> list[str]:
        """What is on that trades accuracy for speed or memory. A score is reported with these."""
        dtypes = {"weights": self.quantization if self.is_quantized else self.dtype, "arithmetic": self.compute_dtype}
        dtypes["cache"] = self.resolved_cache_dtype
        rounded = [f"{dtype} {part}" for part, dtype in dtypes.items() if dtype not in ("auto", "fp32")]
        if eviction := self.resolved_eviction:
            rounded.append(f"{eviction.method} eviction to {eviction.schedule.keep:.0%}")
        return rounded + ["sparse attention"] * self.sparse_attention + ["sparse decoding"] * self.decodes_sparsely

    @property
    def vocab(self) -> int:
        if self.vocab_size is None:
            raise ConfigError("model.vocab_size is not set. Give the size that the weights have.")
        return self.vocab_size

    @property
    def position_limit(self) -> int | None:
        """The length beyond which the model cannot run at all."""
        return None

    @property
    def trained_length(self) -> int | None:
        """The length beyond which the model runs, but has not been taught to."""
        return self.max_position_embeddings

    @property
    def depends_on_call_length(self) -> bool:
        """Whether a token's logits depend on how far its call reaches, so on the chunks and on the other rows."""
        return False

    @property
    def ways_to_extend(self) -> str:
        return "Train on longer samples (data.seq_len), with a larger model.rope_theta."

    @property
    def decodes_sparsely(self) -> bool:
        return False

    @property
    def chooses_keys(self) -> bool:
        """Whether it has learned which keys to read, which leaves nothing for sparse attention to do."""
        return False

    @property
    def can_speculate(self) -> bool:
        """Whether a step of several tokens gives what a step for each does, and can be undone."""
        return not (self.decodes_sparsely or self.depends_on_call_length or self.cuda_graph)

    @property
    def has_uniform_steps(self) -> bool:
        """Whether every decoding step launches the same kernels with the same arguments, as a CUDA graph does."""
        selects = self.decodes_sparsely or self.sparse_attention or self.resolved_eviction
        return not (selects or self.depends_on_call_length)

    @property
    def extra_parts(self) -> list[str]:
        """What its layers have beyond plain attention and an MLP, by name, for whatever has to refuse those."""
        return []

    @property
    def aux_loss_coef(self) -> float:
        """The weight of the experts' load-balancing loss."""
        return 0.0

    @property
    def preferred_hf_type(self) -> str | None:
        """The type to export as, where several of transformers' could hold the model."""
        return None

    @property
    def adapts_to_prompt(self) -> bool:
        """Whether what a cache holds of a text depends on how long the prompt was that the text came in."""
        return self.depends_on_call_length

    def in_place_of(self, before: "ModelConfig") -> Self:
        """Return these settings, without any note on past training that the change from `before` makes untrue."""
        return self

    def starting_values(self) -> dict[str, tuple[str, slice]]:
        """The parameters that a checkpoint may lack, each with the parameter, and its rows, that it then copies."""
        return {}

    def check_decodable(self) -> None:
        """Refuse a model that can read but not yet decode."""

    def after_training_at(self, length: int) -> dict[str, Any]:
        """The changes that make the model count as trained for `length`, and leave its arithmetic alone."""
        return {"max_position_embeddings": length} if length > (self.trained_length or length) else {}

    def dense_counterpart(self) -> dict[str, Any] | None:
        """The settings of the ordinary decoder to measure this model against. None if it is one."""
        return None

    def with_defaults(self, **defaults: Any) -> Self:
        """Fill in the settings that were left open."""
        return self.replace(**{name: value for name, value in defaults.items() if getattr(self, name) in (None, ())})

    def stored(self) -> dict[str, Any]:
        return {name: value for name, value in self.to_dict().items() if name not in self.RUNTIME_KEYS}

    def _require_multiple(self, name: str, of: str) -> None:
        value, divisor = getattr(self, name), getattr(self, of)
        if divisor is not None and value % divisor:
            fitting = [n for n in range(1, min(value, 128) + 1) if value % n == 0]
            raise ValueError(f"model.{name}={value} is not a multiple of model.{of}={divisor}. Try {of} in {fitting}.")
