"""A mixer of one's own: a gated running mean. In this folder, `python running_mean.py` trains and tests it."""

import sys

import torch
from torch import nn

import longctx
from longctx.cli import app


class RunningMean(longctx.Mixer):
    def __init__(self, config):
        super().__init__(mean=(config.dim,))  # the shape of what one sequence keeps
        self.in_proj = nn.Linear(config.dim, 2 * config.dim)
        self.out_proj = nn.Linear(config.dim, config.dim)

    def mix(self, x, mean):  # [B, T, dim] and [B, dim]
        values, gates = self.in_proj(x).to(mean.dtype).chunk(2, -1)
        means = []
        for value, share in zip(values.unbind(1), gates.sigmoid().unbind(1), strict=True):
            means.append(mean := mean.lerp(value, share))
        return self.out_proj(torch.stack(means, 1)), mean


if __name__ == "__main__":
    mixer = ["model.self_mixer=running_mean.RunningMean", "model.sliding_window=null"]
    app(["train", "experiment=yoco_recall", *mixer, "run_dir=mine", *sys.argv[1:]], standalone_mode=False)
    needle = ["--needles", "4", "--questions", "4", "--trials", "2", "--length", "512"]
    app(["eval", "needle", "--checkpoint", "mine", "--trust-code", *needle], standalone_mode=False)
