"""YOCO and GPT-2. They differ from any other language model in their recipes alone."""

from longctx.lit_modules.language_model import LanguageModelModule
from longctx.models.config import ModelConfig


class YocoModule(LanguageModelModule):
    """Trains a YOCO, by default with its authors' recipe, `optim=yoco`. See `LanguageModelModule` for the arguments."""

    recipe = "yoco"

    @staticmethod
    def is_for(config: ModelConfig) -> bool:
        return config.family == "yoco"


class GPT2Module(LanguageModelModule):
    """Trains GPT-2 or a dense OPT, by default with `optim=gpt2`. See `LanguageModelModule` for the arguments."""

    recipe = "gpt2"

    @staticmethod
    def is_for(config: ModelConfig) -> bool:
        return config.family == "gpt"
