"""The settings of GPT-2 and OPT."""

from typing import Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from longctx.config.schema import Fraction
from longctx.models.config import ModelConfig

# The row of the position table that a document's first token reads.
_FIRST_POSITION = {"gpt2": 0, "fairseq": 1, "opt": 2}


class GptConfig(ModelConfig):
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

    @property
    def mlp_dim(self) -> int:
        return self.hidden_dim or 4 * self.dim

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
        assert self.max_position_embeddings is not None, "call with_defaults first"
        return self.max_position_embeddings

    @property
    def ways_to_extend(self) -> str:
        return (
            "Shorten the input, train a model with a larger model.max_position_embeddings, "
            "or use one with rotary positions (YOCO, Llama)."
        )

    @model_validator(mode="after")
    def _heads_divide(self) -> Self:
        self._require_multiple("dim", of="n_heads")
        return self
