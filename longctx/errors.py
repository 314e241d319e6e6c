"""Mistakes that a user can fix. Each message gives the value, the cause and the way out."""

from collections.abc import Iterable
from difflib import get_close_matches


class LongctxError(ValueError):
    """The command line prints these without a traceback and exits with status 2."""


class ConfigError(LongctxError):
    """A setting or an argument is unknown, out of range or at odds with another."""


class CodeError(ConfigError):
    """A class of the user's own is not trusted, or cannot be used. The file that names it is not at fault."""


class DataError(LongctxError):
    """A data or tokenizer file is missing or malformed."""


class CheckpointError(LongctxError):
    """A model or a run cannot be found, read or written."""


class ResourceError(LongctxError):
    """The machine lacks the memory, device or package that the job needs."""


class NoRoomError(ResourceError):
    """A write has met a full disk or a quota."""

    def __init__(self, path: object, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"Cannot write {self.path}: {self.cause}. Nothing that was there is lost. Free some space."


class TrainingError(LongctxError):
    """A run cannot go on."""


def explain(error: BaseException) -> str | None:
    """What to tell the user of an error that they can fix. None for any other, which deserves its traceback."""
    if isinstance(error, LongctxError):
        return str(error)
    if isinstance(error, OSError) and error.errno is not None:
        return f"{error.strerror}{f': {error.filename}' if error.filename else ''}. Fix that, and run it again."
    if is_out_of_memory(error):
        return (
            f"The memory has run out. {str(error).strip()}\n"
            "To train in less, lower data.micro_batch_size, set model.activation_checkpointing=true or use "
            "strategy=fsdp; `longctx plan` compares them, and --resume goes on from the last checkpoint. To generate "
            "or score in less, use a smaller batch, a shorter text, model.cache_dtype=int8 or model.quantization=int8."
        )
    return None


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's errors are told by name and text, so that this needs no import of it."""
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def not_finite(what: str) -> CheckpointError:
    return CheckpointError(
        f"The model's {what} are not finite: its weights are damaged, or they overflow. "
        "Use an earlier checkpoint, or model.compute_dtype=fp32."
    )


def suggest(wrong: str, valid: Iterable[str], prefix: str = "") -> str:
    """Return a sentence that names the nearest valid choice, or all of them if none is near."""
    choices = sorted(valid)
    if nearest := get_close_matches(wrong, choices, n=1):
        return f"Did you mean {prefix}{nearest[0]}?"
    return f"Choose from: {', '.join(choices)}."


def abridge(names: Iterable[str], limit: int = 5) -> str:
    """Join the first few names and count the rest."""
    names = sorted(names)
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
