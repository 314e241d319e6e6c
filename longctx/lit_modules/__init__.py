"""LightningModules and a DataModule for any `Trainer`. `longctx train` uses these too. See docs/lightning.md."""

from longctx.lit_modules.beacon import BeaconModule
from longctx.lit_modules.data import TextDataModule
from longctx.lit_modules.language_model import LanguageModelModule
from longctx.lit_modules.pretraining import GPT2Module, YocoModule
from longctx.lit_modules.sparse_opt import SparseOPTModule
from longctx.models.config import ModelConfig

__all__ = ["BeaconModule", "GPT2Module", "LanguageModelModule", "SparseOPTModule", "TextDataModule", "YocoModule"]


def module_class(config: ModelConfig) -> type[LanguageModelModule]:
    """The most specific module that trains such a model."""
    kinds = SparseOPTModule, BeaconModule, YocoModule, GPT2Module, LanguageModelModule
    return next(kind for kind in kinds if kind.is_for(config))
