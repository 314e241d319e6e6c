"""The defaults of `serve` and `chat`, which `plan` also counts with."""

CACHE_MEMORY, CACHE_DISK = "4GiB", "32GiB"
MAX_BATCH_SIZE = 16
PREFILL_CHUNK_SIZE = 512
# For a model with no settings of its own. A small one rambles at temperature 1, and repeats itself when greedy.
TEMPERATURE, TOP_P = 0.7, 0.9
