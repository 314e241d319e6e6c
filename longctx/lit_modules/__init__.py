"""LightningModules. Every family trains through the same one, since they share one interface."""

from longctx.lit_modules.language_model import LanguageModelModule

__all__ = ["LanguageModelModule"]
