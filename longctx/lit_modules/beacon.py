"""Training with beacons. The model itself knows how its loss differs; a run adds the ratios that it validates at."""

from longctx.lit_modules.language_model import LanguageModelModule
from longctx.models.beacon.model import BeaconLlama


class BeaconModule(LanguageModelModule):
    def configure_model(self) -> None:
        super().configure_model()
        assert isinstance(self.model, BeaconLlama)
        self.model.outside_training = self.model.beacon.for_validation(self.experiment.task.beacon)
