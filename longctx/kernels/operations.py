"""The operations that have a GPU kernel."""

from typing import Literal

Operation = Literal[
    "attention", "gated retention", "selected MLP", "selected attention", "paged attention", "quantized linear"
]
