"""YOCO, "You Only Cache Once" (Sun et al., 2024). See docs/yoco.md."""

from longctx.models.yoco.config import YocoConfig
from longctx.models.yoco.model import Yoco
