"""What the integer products compile to for ARM. Any machine can write that assembly, and only ARM can run it."""

import pytest
from llvmlite import binding, ir

from longctx.kernels.cpu import dot_products
from longctx.kernels.cpu.instructions import I32, read, write
from longctx.kernels.cpu.target import arm_dot_products

STEPS = 8


def products(bits):
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I32.as_pointer()]), "products")
    builder, (memory,) = ir.IRBuilder(function.append_basic_block()), function.args
    sums, *operands = (read(builder, memory, I32(8 * n), I32, 8) for n in range(1 + 2 * STEPS))
    steps = [[pair] for pair in zip(operands[::2], operands[1::2], strict=True)]
    write(builder, memory, I32(0), dot_products.add_dots(builder, [sums], steps, bits)[0])
    builder.ret_void()
    return binding.parse_assembly(str(module))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [("generic", None), ("cortex-a72", None), ("neoverse-n1", "sdot"), ("apple-m1", "sdot"), ("neoverse-v1", "usdot")],
)
def test_each_cpu_multiplies_sixteen_bytes_in_the_best_instruction_that_it_has(monkeypatch, cpu, instruction, bits):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(cpu)
    features = arm_dot_products(machine)
    flags = {"FEATURES": features, "CENTERS_CODES": features == {"dotprod"}, "HAS_VNNI": False, "ADDS_PAIRS": False}
    for name, value in flags.items():
        monkeypatch.setattr(dot_products, name, value)
    used = [word for word in machine.emit_assembly(products(bits)).split() if word.endswith("dot")]
    assert used == ([instruction] * 2 * STEPS if instruction else [])
