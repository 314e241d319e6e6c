"""Plots, drawn without pyplot so that no screen or global state is involved."""

from collections.abc import Mapping, Sequence
from pathlib import Path


def plot_losses(records: Sequence[Mapping[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    for key, label, style in (("train_loss", "training", "-"), ("val_loss", "validation", "o-")):
        if points := [(record["step"], record[key]) for record in records if key in record]:
            axes.plot(*zip(*points, strict=True), style, label=label, linewidth=1.2, markersize=4)
            axes.legend(frameon=False)
    axes.set(xlabel="optimizer step", ylabel="loss (nats per token)")
    axes.grid(alpha=0.3)
    figure.savefig(path)
