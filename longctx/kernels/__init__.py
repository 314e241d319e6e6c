"""One entry point per operation, which chooses between a plain reference and the tuned paths.

Kernels take plain local tensors, with heads laid out as [batch, time, heads, head_dim].
"""

from longctx.kernels.activations import gated_activation, swiglu
from longctx.kernels.attention import attention
from longctx.kernels.backend import Backend
from longctx.kernels.cross_entropy import IGNORE, cross_entropy_and_log_sum, cross_entropy_sum, token_cross_entropy
from longctx.kernels.delta_rule import gated_delta_rule
from longctx.kernels.linear import linear
from longctx.kernels.norms import rms_norm
from longctx.kernels.retention import gated_retention
from longctx.kernels.rotary import rotate
from longctx.kernels.rows import Row
