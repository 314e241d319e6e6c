"""An eviction method of one's own: keys of small norm draw the most attention (Devoto et al., 2024)."""

import longctx


class SmallKeys(longctx.Eviction):
    def score(self, layer):
        return -layer.keys.norm(dim=-1)  # [kv_heads, T]; the highest are kept
