"""Whether a kernel may read a module's weights instead of calling it, and whether that still holds.

A module that a kernel can stand in for has a `fused_form` method. A subclass does not inherit it, as it may differ.
"""

from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

_FORWARD, _DTYPE = attrgetter("forward"), attrgetter("dtype")


class NotFusable(Exception):
    def __init__(self, module: nn.Module, reason: str) -> None:
        self.module, self.reason = module, reason


def fused_form(module: nn.Module, *arguments: Any) -> Any:
    """Return the module as `kernels.blocks` describes it, or raise `NotFusable`."""
    if reason := why_altered(module):
        raise NotFusable(module, reason)
    if "fused_form" not in vars(type(module)):
        raise NotFusable(module, f"is a {type(module).__name__}, which has no fused form")
    if getattr(module, "backend", None) == "reference":
        raise NotFusable(module, "has model.backend=reference")
    return vars(type(module))["fused_form"](module, *arguments)


def why_altered(module: nn.Module) -> str:
    """Return why calling the module may do more than longctx's code does, or nothing."""
    if module._forward_hooks or module._forward_pre_hooks or _global_forward_hooks or _global_forward_pre_hooks:
        return "has a hook"
    # Unlike `__module__`, a function's globals are not copied by `functools.wraps`.
    home = getattr(type(module).forward, "__globals__", {}).get("__name__", "")
    is_builtin = home.startswith(("longctx.", "torch.nn.modules."))
    return "" if is_builtin and "forward" not in vars(module) else "has a forward that is not longctx's"


class ModuleWatch:
    """Tells whether anything below a module has changed, but for its weights' values.

    It runs for every token, so it has no loop in Python.
    """

    def __init__(self, root: nn.Module) -> None:
        self._modules = list(root.modules())[1:]  # without the root, which may hold this watch
        places: list[tuple[dict[str, Any], str]] = []
        for module in self._modules:
            places += [(vars(module), name) for name in ("forward", *vars(module)) if name[0] != "_"]
        containers = [root._modules, *(d for m in self._modules for d in (m._modules, m._parameters, m._buffers) if d)]
        places += [(container, name) for container in containers for name in container]
        self._dicts, self._names = zip(*places, strict=True)
        self._members = list(map(dict.get, self._dicts, self._names))
        self._tensors: list[Any] = [member for member in self._members if type(member) in (Tensor, nn.Parameter)]
        self._classes = list(set(map(type, self._modules)))
        self._sized: list[Any] = [root._modules, _global_forward_hooks, _global_forward_pre_hooks]
        self._sized += [hooks for each in self._modules for hooks in (each._forward_hooks, each._forward_pre_hooks)]
        self._seen = self._look()

    def sees_a_change(self) -> bool:
        return not all(map(is_, map(dict.get, self._dicts, self._names), self._members)) or self._look() != self._seen

    def _look(self) -> list[Any]:
        tensors = self._tensors
        return [
            *map(type, self._modules),
            *map(_FORWARD, self._classes),
            *map(len, self._sized),
            *map(Tensor.data_ptr, tensors),
            *map(Tensor.size, tensors),
            *map(Tensor.is_contiguous, tensors),
            *map(_DTYPE, tensors),
        ]
