"""Settings: Hydra composes them from `conf/`, and typed schemas check them once, before any work starts."""
