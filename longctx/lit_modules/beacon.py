"""Activation Beacon. The model itself knows how its loss differs."""

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.lit_modules.language_model import LanguageModelModule
from longctx.models.beacon.model import BeaconLlama
from longctx.models.config import ModelConfig
from longctx.models.llama.beacon_config import BEACON, beacon_of, with_beacons
from longctx.sharding import ranks


class BeaconModule(LanguageModelModule):
    """Trains the beacons of a frozen Llama-style model, by default with `optim=beacon`.

    A model without beacons gets new ones, with the authors' settings or those of `model.beacon.*` in `overrides`.
    See `LanguageModelModule` for the arguments.
    """

    recipe = "beacon"
    model: BeaconLlama

    @staticmethod
    def is_for(config: ModelConfig) -> bool:
        return beacon_of(config) is not None

    def with_method(self, start: Checkpoint) -> Checkpoint:
        return start.with_config(with_beacons(start.config))

    def trains(self, parameter: str) -> bool:
        return BEACON in parameter

    def configure_model(self) -> None:
        super().configure_model()
        if self._stage is not None:
            validated = beacon_of(self._stage.task.validated_config(self.model.config))
            self.model.eval_config = validated or self.model.beacon

    def update_config(self) -> None:
        """Record the ratios that were drawn, which may be fewer than the candidates."""
        model = self.model
        if any(BEACON in name and parameter.requires_grad for name, parameter in model.named_parameters()):
            ratios = sorted(set(model.beacon.trained_ratios).union(*ranks.all_gather_object(model.ratios_drawn)))
            model.beacon = model.beacon.replace(trained_ratios=ratios)
            model.config = model.config.replace(beacon=model.beacon)
