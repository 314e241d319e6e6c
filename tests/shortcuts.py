"""Hydra and the loss plot take most of a tiny run's time. Commands that run as processes of their own have both."""

from copy import deepcopy

from longctx.config import compose


def take_shortcuts(patch):
    composed = {}

    def once(choices, *deletions, compose_presets=compose._compose_presets):
        if (key := repr((choices, deletions))) not in composed:
            composed[key] = compose_presets(choices, *deletions)
        return deepcopy(composed[key])

    patch.setattr(compose, "_compose_presets", once)
    patch.setattr("longctx.training.train.plot_losses", lambda *_: None)
