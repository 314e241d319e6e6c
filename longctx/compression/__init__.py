"""`longctx compress`: eviction or windowed heads, predicted keys and values, and a quantized KV cache."""
