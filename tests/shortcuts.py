"""The loss plot takes much of a tiny run's time. Commands that run as processes of their own draw it."""


def take_shortcuts(patch):
    patch.setattr("longctx.training.train.plot_losses", lambda *_: None)
