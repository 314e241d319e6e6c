"""The features that may be combined, and the pairs that are refused. `python -m tests.features` prints the table."""

from itertools import combinations
from typing import NamedTuple


class Feature(NamedTuple):
    axis: str  # two features of one axis exclude each other
    title: str  # its row in the table, which it may share
    value: str = ""

    def __str__(self):
        return f"{self.axis}={self.value}" if self.value else self.axis


_ARCHITECTURES = {
    "Llama-style": ("llama", "mistral", "qwen2", "qwen3", "smollm3", "gemma3", "phi3", "granite"),
    "Experts, hybrids, Gemma 4": ("granite_hybrid", "qwen3_5", "gemma4"),
    "GPT-2, OPT": ("gpt2", "opt_350m"),
    "YOCO": ("yoco", "yoco_recall"),
    "Beacon": ("beacon", "beacon_append"),
    "Sparse OPT": ("sparse",),
}
FEATURES = [
    *(Feature("architecture", title, name) for title, names in _ARCHITECTURES.items() for name in names),
    *(Feature("weights", "int8, int4 weights", name) for name in ("int8", "int4", "stored_int4")),
    Feature("weights", "nf4 weights", "nf4"),
    *(Feature("cache", "Quantized cache", name) for name in ("bf16", "int8", "int4")),
    *(Feature("compression", "Compression", name) for name in ("windowed", "filled", "windowed_and_filled")),
    Feature("eviction", "Eviction", "kvzip"),
    Feature("adapter", "Adapter", "default"),
    Feature("adapter", "Unmerged adapter", "apart"),
    Feature("padding", "Padding"),
    Feature("ranks", "Several ranks"),
    Feature("saved_cache", "Saved cache"),
]
PAIRS = [(first, second) for first, second in combinations(FEATURES, 2) if first.axis != second.axis]

# By the titles of a pair, the words that the refusal must have.
_REFUSED = {
    **{(title, "Compression"): "compress is for Llama-style models" for title in ("GPT-2, OPT", "YOCO", "Sparse OPT")},
    ("Experts, hybrids, Gemma 4", "Compression"): "compress does not work on a model with",
    ("Experts, hybrids, Gemma 4", "Several ranks"): "Tensor parallelism does not work on a model with",
    ("Beacon", "Compression"): "compresses its cache already",
    **{(title, "Eviction"): "it is for Llama-style models" for title in ("GPT-2, OPT", "YOCO", "Sparse OPT")},
    ("Beacon", "Eviction"): "it has beacons",
    **{
        (title, "Several ranks"): "--world-size splits plain weights only"
        for title in ("int8, int4 weights", "nf4 weights", "Unmerged adapter")
    },
    ("Several ranks", "Saved cache"): "A saved cache is that of one device",
}
# The exceptions in rows that can evict: what the table calls each, and the words of its refusal.
_CANNOT_EVICT = {
    "mistral": ("Mistral", "no layer of it keeps every token"),
    "gemma4": ("Gemma 4", "share keys and values"),
    **dict.fromkeys(("windowed", "windowed_and_filled"), ("windowed heads", "windows from `compress`")),
}


def _exception(first, second):
    return _CANNOT_EVICT.get(first.value) if second.axis == "eviction" else None


def refusal(first, second):
    """The words that the pair's refusal must have, or None if the pair works."""
    return exception[1] if (exception := _exception(first, second)) else _REFUSED.get((first.title, second.title))


def table():
    cells = {(a.title, b.title): "**refused**" if (a.title, b.title) in _REFUSED else "yes" for a, b in PAIRS}
    cells |= {(a.title, b.title): f"not {exception[0]}" for a, b in PAIRS if (exception := _exception(a, b))}
    rows, columns = (list(dict.fromkeys(titles)) for titles in zip(*cells, strict=True))
    lines = [["", *columns], ["---"] * (len(columns) + 1)]
    lines += [[row, *(cells.get((row, column), "") for column in columns)] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


if __name__ == "__main__":
    print(table(), end="")
