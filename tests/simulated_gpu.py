"""A `cuda` or `mps` device whose tensors keep their values on the CPU.

The code under test takes the branches that it takes on a GPU. The device refuses to mix its tensors with the host's,
and records what would make the host wait, the operations, the calls of SDPA and the bytes that are alive. It says
nothing of CUDA's kernels: neither their speed, nor their rounding, nor their workspaces.
"""

import ctypes
import sys
import traceback
import weakref
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.attention import bias
from torch.nn.attention.bias import CausalBias
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.kernels.flash_double import stand_in_for_pytorchs_copy
from tests.processes import Forked

GPU, CPU, aten = torch.device("cuda", 0), torch.device("cpu"), torch.ops.aten
MPS = torch.device("mps", 0)
# What C++ takes the device for. Autograd would ask a `cuda` tensor for its stream. CUDA's autocast takes both.
_IN_CPP = torch.device("xla", 0)
# Their results, or the sizes of those, have to be read on the host.
_READ_BACK = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCUDA)
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


@dataclass
class Record:
    syncs: list[str] = field(default_factory=list)  # each with the line of longctx that caused it
    operations: int = 0
    functions: set[str] = field(default_factory=set)
    bytes_to_host: int = 0
    attention_calls: list[dict] = field(default_factory=list)
    live_bytes: int = 0
    peak_bytes: int = 0

    def reset(self):
        self.syncs, self.attention_calls, self.operations, self.bytes_to_host = [], [], 0, 0
        self.peak_bytes = self.live_bytes


record = Record()
_storages = weakref.WeakSet()


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda, is_mps = GPU, True, False

    @staticmethod
    def __new__(cls, held):
        if cls.is_mps and held.dtype in (torch.float64, torch.complex128):
            raise TypeError(f"mps has no {held.dtype}")
        options = {"dtype": held.dtype, "device": _IN_CPP, "_extra_dispatch_keys": _AUTOCAST}
        self = torch.Tensor._make_wrapper_subclass(cls, held.shape, held.stride(), held.storage_offset(), **options)
        self.held = held
        if (storage := held.untyped_storage()) not in _storages:
            _storages.add(storage)
            _count_bytes(storage.nbytes())
            weakref.finalize(storage, _count_bytes, -storage.nbytes())
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})

    def to(self, *args, **kwargs):
        args, kwargs = tree_map_only(
            torch.device, lambda x: _IN_CPP if x.type == self.device.type else x, (args, kwargs)
        )
        return super().to(*args, **kwargs)

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"GpuTensor({self.held})"


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})


def _count_bytes(size):
    record.live_bytes += size
    record.peak_bytes = max(record.peak_bytes, record.live_bytes)


def _sync(cause):
    ours = [frame for frame in traceback.extract_stack() if "/longctx/" in frame.filename]
    record.syncs.append(f"{cause} at {ours[-1].filename}:{ours[-1].lineno}" if ours else str(cause))


def _run(function, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    from_gpu, target = any(isinstance(x, GpuTensor) for x in tensors), kwargs.get("device")
    to_gpu = from_gpu if target is None else target.type in (GpuTensor.device.type, "xla")
    if not (from_gpu or to_gpu):
        return function(*args, **kwargs)
    if function is aten._conj.default:  # below this level, PyTorch no longer honours a view's flag
        function = aten._conj_physical.default
    _check(function, args, kwargs, tensors, to_gpu)
    record.operations += not function.is_view and "empty" not in function.__name__
    held_args, held_kwargs = tree_map_only(GpuTensor, lambda x: x.held, (args, kwargs))
    result = function(*held_args, **(held_kwargs | {"device": CPU} if to_gpu and target else held_kwargs))
    if function is aten.copy_.default:
        return args[0]
    if not to_gpu:
        return result
    record.functions.add(str(function))
    result = tree_map_only(torch.Tensor, GpuTensor, result)
    return return_and_correct_aliasing(function, args, kwargs, result) if from_gpu and result is not None else result


def _check(function, args, kwargs, tensors, to_gpu):
    if function in (aten._to_copy.default, aten.copy_.default):
        in_place = function is aten.copy_.default
        source, arrives = (args[1], not args[0].is_cpu) if in_place else (args[0], to_gpu)
        blocking = not (any(args[2:]) or kwargs.get("non_blocking"))
        record.bytes_to_host += 0 if arrives else source.nbytes
        if not arrives or (blocking and source.is_cpu and (source.ndim or not in_place)):
            _sync("a copy to the GPU" if arrives else "a copy to the host")
    elif function.overloadpacket in _INDEXING:
        if args[0].is_cpu:
            raise RuntimeError(f"{function} of a tensor on the host, with one on the GPU")
        if any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in args[1]):
            _sync("indexing by a mask or from the host")
    elif kwargs.get("device") is None and any(x.is_cpu and x.ndim for x in tensors):
        raise RuntimeError(f"{function} got tensors on both the host and the GPU")
    elif _READ_BACK.intersection(function.tags):
        _sync(function)


def _attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, enable_gqa=False):
    """A fused kernel, as on a GPU: it keeps no scores, under dropout either. It drops nothing."""
    masked = attn_mask is not None and not isinstance(attn_mask, CausalBias)
    call = {"cudnn": torch.backends.cuda.cudnn_sdp_enabled(), "kv_heads": k.shape[1], "queries": q.shape[2]}
    # The flash kernel takes no mask and no fp32, and the memory-efficient one no grouped heads.
    call["fused"] = not enable_gqa or (not masked and q.dtype != torch.float32)
    record.attention_calls.append(call)
    if isinstance(attn_mask, CausalBias):
        attn_mask = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    if torch.is_autocast_enabled("cuda"):
        q, k, v = (x.to(torch.get_autocast_dtype("cuda")) for x in (q, k, v))
    if attn_mask is not None:
        attn_mask = q.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -torch.inf)
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, is_causal, attn_mask=attn_mask)[0]


def _allow_device_guards():
    """Indexing makes a tensor's device the current one. Ours get the CPU's way of doing so, which is nothing."""
    library = ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/libc10.*"))))
    guards, kinds = "_ZN3c104impl26device_guard_impl_registryE", torch._C._autograd.DeviceType
    registry = (ctypes.c_void_p * int(kinds.PrivateUse1)).in_dll(library, guards)
    registry[int(kinds.CUDA)] = registry[int(kinds.MPS)] = registry[int(kinds.XLA)] = registry[int(kinds.CPU)]


def _simulate(function, arguments, device):
    GpuTensor.device, GpuTensor.is_cuda, GpuTensor.is_mps = device, device == GPU, device == MPS
    _allow_device_guards()
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor(..., device=)` then copies where a mode can see it
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_swap_module_params_on_conversion(True)  # setting `.data` would not change the values held
    torch.cuda._lazy_init = lambda: None
    torch.cuda.get_device_capability = lambda _=None: (9, 0)
    torch.cuda.is_bf16_supported = lambda **_: True
    torch.cuda.mem_get_info = lambda _: (80 * 2**30, 80 * 2**30)
    torch.cuda.memory_reserved = lambda _: 0
    torch.mps.device_count = lambda: 1
    torch.mps.recommended_max_memory = lambda: 16 * 2**30
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    sys.modules["longctx.kernels.triton.launch"] = None  # its kernels need the real thing, so PyTorch's stand in
    bias.causal_lower_right = _disable_current_modes()(bias.causal_lower_right)  # no mode can make its subclass
    on_host = F.scaled_dot_product_attention
    F.scaled_dot_product_attention = lambda q, *more, **named: (on_host if q.is_cpu else _attention)(q, *more, **named)
    _library = stand_in_for_pytorchs_copy()
    with _Factories():
        return function(*arguments)


def on_simulated_gpu(function, *arguments, device=GPU):
    """Call an importable function in a process that has the device, and return its result."""
    with Forked(_simulate, function, arguments, device, environment={"CUDA_VISIBLE_DEVICES": ""}) as process:
        errors = process.communicate()[1]
        assert process.returncode == 0, errors[-6000:]
        return process.result()
