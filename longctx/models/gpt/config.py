"""The settings of GPT-2 and OPT."""

from typing import ClassVar, Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from longctx.config.schema import Fraction
from longctx.errors import ConfigError
from longctx.models.config import ModelConfig
from longctx.models.layers import AttentionSpec
from longctx.models.sparse.config import ROUTER, SparseConfig

# The row of the position table that a document's first token reads.
_FIRST_POSITION = {"gpt2": 0, "fairseq": 1, "opt": 2}


class GptConfig(ModelConfig):
    ADD_ONS: ClassVar = (ROUTER,)

    family: Literal["gpt"] = "gpt"
    variant: Literal["gpt2", "fairseq", "opt"] = "gpt2"  # fairseq is its `hf_gpt2` model
    n_heads: PositiveInt
    hidden_dim: PositiveInt | None = None  # None is 4 * dim
    embed_dim: PositiveInt | None = None  # the width of the word table; None is dim
    activation: Literal["gelu_tanh", "gelu", "relu"] | None = None  # None is the variant's
    norm_eps: PositiveFloat | None = None  # None is the variant's
    norm_first: bool = True  # False puts each norm after its residual, as opt-350m does
    residual_in_fp32: bool = False
    tie_embeddings: bool = True
    dropout: Fraction = 0.1
    attention_dropout: Fraction = 0.1
    sparse: SparseConfig | None = None

    @property
    def mlp_dim(self) -> int:
        return self.hidden_dim or 4 * self.dim

    @property
    def attention_spec(self) -> AttentionSpec:
        return AttentionSpec(self.n_heads, self.n_heads, self.dim // self.n_heads)

    @property
    def word_dim(self) -> int:
        return self.embed_dim or self.dim

    @property
    def eps(self) -> float:
        return self.norm_eps or (1e-6 if self.variant == "fairseq" else 1e-5)

    @property
    def nonlinearity(self) -> str:
        return self.activation or ("relu" if self.variant == "opt" else "gelu_tanh")

    @property
    def first_position(self) -> int:
        return _FIRST_POSITION[self.variant]

    @property
    def position_limit(self) -> int:
        if self.max_position_embeddings is None:
            raise ConfigError("model.max_position_embeddings is not set. Give the size of the position table.")
        return self.max_position_embeddings

    @property
    def ways_to_extend(self) -> str:
        return (
            "Shorten the input, train a model with a larger model.max_position_embeddings, "
            "or use one with rotary positions (YOCO, Llama)."
        )

    @property
    def routes_neurons(self) -> bool:
        return self.sparse is not None and self.sparse.mlp_router is not False and self.nonlinearity == "relu"

    @property
    def decodes_sparsely(self) -> bool:
        return self.sparse is not None and self.sparse.trained

    def check_decodable(self) -> None:
        if (sparse := self.sparse) is None:
            return
        if not sparse.trained:
            raise ConfigError(
                "model.sparse is set, but this model has no trained routers. Train them with "
                "`longctx train task=routers checkpoint=MODEL`, or run it dense with model.sparse=null."
            )
        if self.routes_neurons and sparse.mlp_rule == "topk" and not sparse.mlp_topk and sparse.mlp_density is None:
            raise ConfigError(
                "Nothing says how many neurons the MLP routers choose. Import the calibrated k with --topk, "
                "or set model.sparse.mlp_density or model.sparse.mlp_rule=threshold."
            )

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        self._require_multiple("dim", of="n_heads")
        if self.sparse is not None:
            self.sparse.check_fits(self.n_layers, self.n_heads, self.mlp_dim, self.nonlinearity)
            if not (self.sparse.attn_router or self.routes_neurons):
                raise ValueError("model.sparse has neither router. Turn one on, or set model.sparse=null.")
        return self
