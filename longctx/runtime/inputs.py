"""Checks of the tensors that a caller gives a model."""

from torch import Tensor

from longctx.errors import ConfigError


def check_inputs(ids: Tensor, attention_mask: Tensor | None, document_ids: Tensor | None, vocab: int) -> None:
    if ids.ndim != 2 or ids.numel() == 0 or ids.is_floating_point():
        raise ConfigError(f"input_ids must be integers [batch, time], not empty. Got {ids.dtype} {list(ids.shape)}.")
    check_shapes(ids, attention_mask=attention_mask, document_ids=document_ids)
    if ids.is_cpu:  # on a GPU this would stall every step, and its kernels check too
        check_vocabulary("input_ids", ids if attention_mask is None else ids * attention_mask.bool(), vocab)


def check_shapes(ids: Tensor, **others: Tensor | None) -> None:
    for name, other in others.items():
        if other is not None and other.shape != ids.shape:
            raise ConfigError(
                f"{name} is {list(other.shape)} but input_ids is {list(ids.shape)}. "
                "They must match: with a cache, both cover the new tokens only."
            )


def check_vocabulary(name: str, ids: Tensor, vocab: int) -> None:
    if ids.numel() and (outside := [value for value in map(int, ids.aminmax()) if not 0 <= value < vocab]):
        raise ConfigError(f"{name} holds {outside[0]}, outside the vocabulary of {vocab:,}. Use the model's tokenizer.")
