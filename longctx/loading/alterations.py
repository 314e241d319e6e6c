"""Whether a module is still the model that its config describes. A checkpoint holds no code."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from longctx.errors import CheckpointError
from longctx.models.base import LanguageModel
from longctx.models.layers import ExpertLinear
from longctx.models.registry import meta_model
from longctx.sharding import ranks

_OWN_PACKAGES = ("longctx.", "torch.", "contextlib")  # FSDP adds methods and hooks, and decorators wrap ours
_PROBE_TOKENS = 128
_GLOBAL_HOOKS = (nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks)


def check_unaltered(model: LanguageModel, *, sharded: bool) -> None:
    """Refuse a model that its config and weights would not give back. Every rank of a sharded one must call this."""
    if alteration := next(_alterations(model, sharded=sharded), None):
        raise CheckpointError(
            f"The model's {alteration}. A checkpoint holds settings and weights alone, and would give the stock model. "
            "Undo the change and make it again after loading, or keep model.state_dict() with torch.save."
        )
    hooked = [name or "model" for name, module in model.named_modules() if any(map(_foreign_hooks, _hooks(module)))]
    hooked += ["every module"] * any(map(_foreign_hooks, _GLOBAL_HOOKS))
    if sharded:  # all ranks take part in a call, though only one may have a hook
        hooked = [name for names in ranks.all_gather_object(hooked) for name in names]
    if hooked and _hooks_change_logits(model):
        raise CheckpointError(
            f"A hook changes the model's logits, and a checkpoint cannot hold it. The first is on {hooked[0]}. "
            "Remove it, and register it again after loading."
        )


def _alterations(model: LanguageModel, *, sharded: bool) -> Iterator[str]:
    modules = dict(model.named_modules(remove_duplicate=False))
    for path, stock in meta_model(model.config).named_modules(remove_duplicate=False):
        module, prefix = modules.get(f"{path}.base_layer", modules.get(path)), f"{path}." if path else ""
        if module is None:
            yield f"{path} is missing"
        elif isinstance(module, type(stock)):
            foreign = (name for name in _methods(type(stock)) if not _is_own_method(module, name))
            patched = (name for name in foreign if not _comes_with_named_class(module, stock, name))
            yield from (f"{prefix}{name} is not longctx's" for name in patched)
            constants = _constants(stock, with_specs=not sharded)  # a rank's spec has only its own heads
            changed = (name for name, value in constants.items() if getattr(module, name, None) != value)
            yield from (f"{prefix}{name} is not what its config says" for name in changed)
            if isinstance(module, nn.ModuleList) and len(module) != len(stock._modules):
                yield f"{path} has {len(module)} entries, which is not what its config says"
        elif not _stands_in(module, stock):
            yield f"{path} is a {type(module).__name__}, where its config has a {type(stock).__name__}"


def _methods(kind: type) -> list[str]:
    own = [base for base in kind.__mro__ if base.__module__.startswith("longctx.")]
    names = [name for base in own for name, value in vars(base).items() if inspect.isfunction(value)]
    return [name for name in dict.fromkeys(["forward", "__call__", *names]) if name != "__init__"]


def _constants(module: nn.Module, *, with_specs: bool) -> dict[str, object]:
    """Such as a norm's epsilon. Sizes show in the weights, and neither dropout nor the backend changes a prediction."""
    constants = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, float | str) or (with_specs and name == "spec")
    }
    return {name: value for name, value in constants.items() if name not in ("dropout", "backend")}


def _stands_in(module: nn.Module, stock: nn.Module) -> bool:
    """Return whether `module` is a quantized or a parallel form of a matrix, or PyTorch's plain one."""
    if type(module) in (nn.Linear, nn.Embedding):
        return isinstance(stock, type(module))
    is_matrix = isinstance(stock, nn.Linear | nn.Embedding | ExpertLinear)
    return is_matrix and type(module).__module__.startswith("longctx.") and _is_own(module.forward)


def _is_own_method(module: nn.Module, name: str) -> bool:
    """Another module's method is our code too, but it uses that module's weights."""
    method = inspect.getattr_static(module, name)
    return _is_own(method) and getattr(method, "__self__", module) is module


def _comes_with_named_class(module: nn.Module, stock: nn.Module, name: str) -> bool:
    """A class of the user's own, which the config names by its import path, is loaded with its methods."""
    is_users = not type(stock).__module__.startswith(_OWN_PACKAGES)
    return is_users and inspect.getattr_static(module, name) is inspect.getattr_static(stock, name)


def _is_own(function: Any) -> bool:
    """Unlike `__module__`, a function's globals are not copied by `functools.wraps`."""
    function = function.func if isinstance(function, partial) else function
    homes = (getattr(each, "__globals__", {}).get("__name__", "") for each in (function, inspect.unwrap(function)))
    return all(home.startswith(_OWN_PACKAGES) for home in homes)


def _hooks(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks


def _foreign_hooks(hooks: dict[int, Any]) -> list[int]:
    return [key for key, hook in hooks.items() if not _is_own(hook)]


@torch.no_grad()
def _hooks_change_logits(model: LanguageModel) -> bool:
    """Most hooks only watch, as those of a logger do. A few tokens, read with and without them, tell."""
    length = min(_PROBE_TOKENS, model.config.position_limit or _PROBE_TOKENS)
    ids = torch.arange(length, device=model.device)[None] % model.config.vocab
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        hooked = model.eval()(ids)
        for hooks in (*_GLOBAL_HOOKS, *(each for module in model.modules() for each in _hooks(module))):
            for key in _foreign_hooks(hooks):
                undo.callback(hooks.__setitem__, key, hooks[key])
                hooks[key] = lambda *_: None
        return not torch.allclose(hooked, model(ids), atol=1e-5, equal_nan=True)
