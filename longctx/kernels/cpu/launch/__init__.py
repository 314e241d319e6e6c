"""From tensors to the compiled loops. Inputs are fp32 on the CPU, and nothing here has a gradient.

The loops trust their sizes, so each function checks them, and returns None for a case that the loops do not cover.
"""

from longctx.kernels.cpu.launch.attention import (
    as_pages,
    best_slots,
    paged_attention,
    reads_in_place,
    selected_attention,
    sketch_pages,
    top_k_attention,
)
from longctx.kernels.cpu.launch.decoder import Program, can_fuse, ends_for
from longctx.kernels.cpu.launch.experts import experts
from longctx.kernels.cpu.launch.operations import (
    gated_activation,
    linear,
    matrix_rows,
    pack_entries,
    retention,
    rms_norm,
    rotate,
    selected_mlp,
)
from longctx.kernels.cpu.launch.recurrence import recurrence
