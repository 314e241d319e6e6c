"""LightningModules. Every family trains through the same one, and a task adds only what differs."""

from longctx.lit_modules.beacon import BeaconModule
from longctx.lit_modules.language_model import LanguageModelModule
from longctx.lit_modules.routers import RoutersModule

__all__ = ["BeaconModule", "LanguageModelModule", "RoutersModule"]
