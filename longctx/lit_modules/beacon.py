"""Training with beacons. The model itself knows how its loss differs; a run sees to its ratios."""

from dataclasses import replace

from longctx.checkpoints.checkpoint import Checkpoint
from longctx.lit_modules.language_model import LanguageModelModule
from longctx.models.beacon.model import BeaconLlama
from longctx.models.llama.beacon_config import BEACON
from longctx.sharding import ranks


class BeaconModule(LanguageModelModule):
    model: BeaconLlama

    def configure_model(self) -> None:
        super().configure_model()
        self.model.outside_training = self.model.beacon.for_validation(self.experiment.task.beacon)

    def checkpoint(self) -> Checkpoint:
        """It records the ratios that were drawn, which may be fewer than the candidates."""
        saved, beacon = super().checkpoint(), self.model.beacon
        if not self.experiment.task.trains(f".{BEACON}"):
            return saved
        ratios = sorted(set(beacon.trained_ratios).union(*ranks.all_gather_object(self.model.ratios_drawn)))
        return replace(saved, config=saved.config.replace(beacon=beacon.replace(trained_ratios=ratios)))
