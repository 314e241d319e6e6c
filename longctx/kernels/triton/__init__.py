"""Triton kernels for NVIDIA GPUs. With TRITON_INTERPRET=1 they run on CPU tensors too, slowly.

Every kernel keeps to these rules, none of which the interpreter would enforce:

- Offsets are 64-bit, and grids have one axis, because CUDA's other two end at 65,535.
- Products take operands of one dtype and accumulate in fp32.
- Each element of a result is written by one program. There are no atomics, so results repeat bit for bit.
- The result of a product is never transposed: Triton 3.4 to 3.7.0 miscompile that for Hopper.
"""
