"""The defaults of `serve` and `chat`, which `plan` also counts with."""

CACHE_MEMORY, CACHE_DISK = "4GiB", "32GiB"
MAX_BATCH_SIZE = 16
PREFILL_CHUNK_SIZE = 512
