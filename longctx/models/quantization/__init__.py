"""Weight formats. To add one, subclass `Quantizer` and list it here."""

from collections.abc import Collection

from longctx.models.base import LanguageModel
from longctx.models.config import ModelConfig
from longctx.models.quantization.integer import Integer
from longctx.models.quantization.nf4 import NF4
from longctx.models.quantization.quantizer import QuantizedModule, Quantizer

QUANTIZERS: dict[str, Quantizer] = {"int8": Integer(8), "int4": Integer(4), "nf4": NF4()}


def quantizer_for(config: ModelConfig) -> Quantizer | None:
    return QUANTIZERS.get(config.quantization)


def is_storable(config: ModelConfig) -> bool:
    """Whether the model is quantized in a format that a checkpoint can hold."""
    return (quantizer := quantizer_for(config)) is not None and quantizer.storable


def quantized_weights(model: LanguageModel, trained: Collection[str] = ()) -> dict[str, Quantizer]:
    """The weights of a plain meta model that `model.quantization` converts, each with its format."""
    quantizer = quantizer_for(model.config)
    formats = quantizer.formats(model) if quantizer else {}
    return {name: each for name, each in formats.items() if name not in trained}
