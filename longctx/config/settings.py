"""The base of every schema, and the messages for settings that break one."""

from collections.abc import Iterator, Mapping
from typing import Any, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from longctx.errors import ConfigError, suggest

# PyTorch, NumPy and itertools count in 64 bits, and sums of counts must fit too.
LARGEST_COUNT = 10**18
# A seed is not a count, and a huge max_new_tokens is how people ask for no limit.
_UNBOUNDED = ("seed", "max_new_tokens")


def is_huge(name: str | None, value: object) -> bool:
    """Whether a setting or an option of this name is, or lists, a count that is too large to work with."""
    values = value if isinstance(value, list | tuple) else [value]
    return name not in _UNBOUNDED and any(isinstance(each, int) and abs(each) > LARGEST_COUNT for each in values)


class Settings(BaseModel):
    """Immutable settings. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*")
    @classmethod
    def _is_not_huge(cls, value: Any, info: ValidationInfo) -> Any:
        if is_huge(info.field_name, value):
            raise PydanticCustomError("huge", "It is more than 10^18, the largest count")
        return value

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Check `values`. Messages spell each key as an override does, after `prefix`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = dict.fromkeys(cls._explain(problem, prefix) for problem in error.errors())
            raise ConfigError("\n".join(problems)) from None

    def replace(self, **changes: Any) -> Self:
        """Return a checked copy with some settings changed."""
        return self.parse(dict(self) | changes)

    def changed(self) -> list[str]:
        """The settings that differ from their defaults."""
        return [name for name, field in type(self).model_fields.items() if getattr(self, name) != field.default]

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", serialize_as_any=True)

    @classmethod
    def keys_below(cls, prefix: str = "") -> Iterator[str]:
        for name, field in cls.model_fields.items():
            yield prefix + name
            is_list = get_origin(field.annotation) is tuple  # no override reaches into one
            for kind in () if is_list else (field.annotation, *get_args(field.annotation)):
                if isinstance(kind, type) and issubclass(kind, Settings):
                    yield from kind.keys_below(f"{prefix}{name}.")

    @classmethod
    def _explain(cls, problem: ErrorDetails, prefix: str) -> str:
        key, value = prefix + ".".join(map(str, problem["loc"])), problem["input"]
        match problem["type"]:
            case "extra_forbidden":
                while isinstance(value, dict) and value:
                    name, value = next(iter(value.items()))
                    key += f".{name}"
                return f"Unknown setting {key}. {cls._suggest_key(key, prefix)}"
            case "missing":
                return f"The setting {key} is missing. Give it as {key}=VALUE."
            case "value_error":
                return str(problem["ctx"]["error"])
        return f"{key}={value} is not valid: {problem['msg'][0].lower()}{problem['msg'][1:]}."

    @classmethod
    def _suggest_key(cls, key: str, prefix: str) -> str:
        valid = list(cls.keys_below(prefix))
        section, _, name = key.rpartition(".")
        if misplaced := [other for other in valid if other.rpartition(".")[2] == name]:
            return f"Did you mean {' or '.join(misplaced)}?"
        siblings = [other.rpartition(".")[2] for other in valid if other.rpartition(".")[0] == section]
        return suggest(name, siblings, f"{section}.") if section and siblings else suggest(key, valid)
