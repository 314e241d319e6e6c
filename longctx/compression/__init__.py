"""`longctx compress`: windowed heads, filled upper caches and a narrow cache for a pretrained model."""
