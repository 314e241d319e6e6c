"""The instruction set that the kernels are compiled for."""

from llvmlite import binding
from numba import config
from numba.core.codegen import get_host_cpu_features

_TRIPLE = binding.get_process_triple()
IS_ARM = _TRIPLE.startswith(("aarch64", "arm64"))
_SUM_OF_PRODUCTS = """define i32 @probe(<16 x i8> %a, <16 x i8> %b) {{
  %left = {} <16 x i8> %a to <16 x i32>
  %right = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %left, %right
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}}
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)"""


def arm_dot_products(machine: binding.TargetMachine) -> set[str]:
    """On ARM these follow from the CPU's name, and LLVM lists neither. So see whether it writes their instructions."""
    return {
        feature
        for feature, widening, instruction in (("dotprod", "sext", "sdot"), ("i8mm", "zext", "usdot"))
        if instruction in machine.emit_assembly(binding.parse_assembly(_SUM_OF_PRODUCTS.format(widening))).split()
    }


def _features() -> set[str]:
    # NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose another instruction set than the host's.
    listed = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    if not IS_ARM:
        return {name[1:] for name in listed.split(",") if name.startswith("+")}
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    name = binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
    return arm_dot_products(binding.Target.from_triple(_TRIPLE).create_target_machine(name, listed))


FEATURES = _features()
