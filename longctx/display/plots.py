"""Plots, drawn without pyplot so that no screen or global state is involved."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def _axes(path: Path, xlabel: str, ylabel: str) -> Iterator[Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    yield axes
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.grid(alpha=0.3)
    suffix = path.suffix[1:].lower()
    figure.savefig(path, format=suffix if suffix in ("svg", "pdf") else "png")


def plot_losses(records: Sequence[Mapping[str, float]], path: Path) -> None:
    with _axes(path, "optimizer step", "loss (nats per token)") as axes:
        for key, label, style in (("train_loss", "training", "-"), ("val_loss", "validation", "o-")):
            if points := [(record["step"], record[key]) for record in records if key in record]:
                axes.plot(*zip(*points, strict=True), style, label=label, linewidth=1.2, markersize=4)
                axes.legend(frameon=False)


def plot_tradeoff(points: Mapping[str, tuple[float, float]], path: Path) -> None:
    with _axes(path, "decoded tokens a second", "perplexity") as axes:
        for name, point in points.items():
            axes.scatter(*point, label=name)
        axes.set_yscale("log")
        axes.legend(frameon=False)
