"""The defaults of `serve` and `chat`, which `plan` also counts with."""

CACHE_MEMORY, CACHE_DISK = "4GiB", "32GiB"
MAX_BATCH_SIZE = 16
PREFILL_CHUNK_SIZE = 512
TOKENS_RESERVED = 256  # for a reply. Most are shorter, and a longer one's cache grows
