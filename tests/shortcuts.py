"""What takes much of a tiny run's time. Commands that run as processes of their own still do all of it."""

from functools import cache

import typer


def take_shortcuts(patch):
    patch.setattr("longctx.training.train.plot_losses", lambda *_: None)
    patch.setattr("os.fsync", lambda _: None)  # only a power cut could tell the difference
    patch.setattr("typer.main.get_command", cache(typer.main.get_command))
