"""Plots, drawn without pyplot so that no screen or global state is involved."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from longctx.files import new_file

Curve = Sequence[tuple[float, float]]


@contextmanager
def _figure(path: Path, width: float = 7, height: float = 4) -> Iterator[Any]:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False}), new_file(path, force=True) as partial:  # a path may hold a $
        figure = Figure(figsize=(width, height), dpi=120, layout="constrained")
        yield figure
        suffix = path.suffix[1:].lower()
        figure.savefig(partial, format=suffix if suffix in ("svg", "pdf") else "png")


@contextmanager
def _axes(path: Path, xlabel: str, ylabel: str) -> Iterator[Any]:
    with _figure(path) as figure:
        axes = figure.subplots()
        yield axes
        axes.set(xlabel=xlabel, ylabel=ylabel)
        axes.grid(alpha=0.3)


def _logarithmic(axes: Any, name: str) -> None:
    from matplotlib.ticker import FuncFormatter, NullFormatter

    axis = getattr(axes, f"{name}axis")
    getattr(axes, f"set_{name}scale")("log", base=2)
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1 else f"{value:.2g}"))
    axis.set_minor_formatter(NullFormatter())


def _draw_curves(axes: Any, curves: Sequence[tuple[str, Curve]], ylabel: str) -> None:
    for name, points in curves:
        axes.plot(*zip(*points, strict=True), "o-", label=name, linewidth=1.2, markersize=4)
    _logarithmic(axes, "x")
    axes.set(xlabel="tokens of context", ylabel=ylabel)
    axes.grid(alpha=0.3)


def plot_losses(records: Sequence[Mapping[str, float]], path: Path) -> None:
    with _axes(path, "optimizer step", "loss (nats per token)") as axes:
        for key, label, style in (("train_loss", "training", "-"), ("val_loss", "validation", "o-")):
            if points := [(record["step"], record[key]) for record in records if key in record]:
                axes.plot(*zip(*points, strict=True), style, label=label, linewidth=1.2, markersize=4)
                axes.legend(frameon=False)


def plot_runs(runs: Mapping[str, Sequence[Mapping[str, float]]], path: Path) -> None:
    """A line for the training loss of each run, and dots of the same colour for its validation loss."""
    with _axes(path, "optimizer step", "loss (line: training, dots: validation)") as axes:
        for index, (name, records) in enumerate(runs.items()):
            for key, style, label in (("train_loss", "-", name), ("val_loss", "o", None)):
                points = [record for record in records if key in record]
                steps, losses = ([point[each] for point in points] for each in ("step", key))
                axes.plot(steps, losses, style, color=f"C{index}", label=label, linewidth=1.2, markersize=4)
        axes.legend(frameon=False, fontsize="small")


def plot_tradeoff(points: Mapping[str, tuple[float, float]], path: Path) -> None:
    with _axes(path, "decoded tokens a second", "perplexity") as axes:
        for name, point in points.items():
            axes.scatter(*point, label=name)
        axes.legend(frameon=False)


def plot_comparison(curves: Sequence[tuple[str, Curve]], bars: Mapping[str, Sequence[float]], path: Path) -> None:
    """Loss by position, and below it one panel of `bars` for each further figure."""
    with _figure(path, 8, 6 if bars else 4) as figure:
        panels = figure.subplot_mosaic([["curves"] * len(bars)] * 2 + [list(bars)] if bars else [["curves"]])
        _draw_curves(panels["curves"], curves, "bits per byte")
        panels["curves"].legend(frameon=False)
        for name, values in bars.items():
            panels[name].bar(range(len(values)), values, color=[f"C{index}" for index in range(len(values))])
            panels[name].set(title=name, xticks=[])


def plot_against_length(panels: Mapping[str, Sequence[tuple[str, Curve]]], path: Path) -> None:
    with _figure(path, 4 * len(panels), 4) as figure:
        for axes, (name, curves) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
            _draw_curves(axes, curves, name)
            _logarithmic(axes, "y")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)


def plot_against_bytes(panels: Mapping[str, Sequence[tuple[str, Curve]]], path: Path) -> None:
    with _figure(path, 4.5 * len(panels), 4) as figure:
        for axes, (label, curves) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
            _draw_curves(axes, [(name, [(size / 2**20, y) for size, y in points]) for name, points in curves], label)
            axes.set(xlabel="cache (MiB)")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)


def plot_scores(curves: Sequence[tuple[str, Curve]], threshold: float | None, path: Path) -> None:
    """Scores out of 100 by length, with a line at any score to beat."""
    with _figure(path) as figure:
        axes = figure.subplots()
        _draw_curves(axes, curves, "mean score")
        if threshold is not None:
            axes.axhline(threshold, color="grey", linestyle="--", linewidth=1)
        axes.set_ylim(-2, 102)
        axes.legend(frameon=False, fontsize="small")


def plot_heat_map(
    accuracy: Sequence[Sequence[float]], lengths: Sequence[int], depths: Sequence[float], path: Path
) -> None:
    """`accuracy` has a row for each depth."""
    with _figure(path) as figure:
        axes = figure.subplots()
        figure.colorbar(axes.imshow(accuracy, vmin=0, vmax=1, cmap="viridis", aspect="auto"), label="share found")
        axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths], rotation=30, ha="right")
        axes.set_yticks(range(len(depths)), [f"{depth:.0%}" for depth in depths])
        axes.set(xlabel="tokens in the prompt", ylabel="depth of the needle")


def plot_compression(
    shares: Sequence[Sequence[float]],
    split: int | None,
    tried: Sequence[tuple[float, float, float]],
    chosen: tuple[float, float],
    path: Path,
) -> None:
    """The share of the tokens that each head [layers][KV heads] keeps, and the size, KL and retrieval of each try."""
    with _figure(path, 7, 6) as figure:
        heads, curve = figure.subplots(2, height_ratios=[1, 2])
        image = heads.imshow(list(zip(*shares, strict=True)), cmap="Blues", vmin=0, vmax=1, aspect="auto")
        figure.colorbar(image, label="share kept")
        heads.set(
            xlabel="layer", ylabel="KV head", yticks=[], title="" if split is None else "right of the line: filled"
        )
        if split is not None:
            heads.axvline(split - 0.5, color="C1")
        sizes, divergences, retrievals = ([point[part] for point in tried] for part in range(3))
        figure.colorbar(curve.scatter(sizes, divergences, c=retrievals, vmin=0, vmax=1), label="retrieval")
        curve.scatter(*chosen, marker="*", s=200, color="C3", label="chosen, on held-out text")
        curve.set(xlabel="cache (MiB), at twice the samples' length", ylabel="KL (nats a token)")
        curve.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False)
