"""Eviction: each KV head keeps only the tokens that a method scores highest. `cache/eviction.py` stores them."""
