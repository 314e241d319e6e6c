"""The fields that the Activation Beacon authors add to a config of transformers."""

import warnings
from collections.abc import Mapping
from typing import Any

from longctx.models.llama.architectures.rope_fields import rope_parameters
from longctx.models.llama.beacon_config import BEACON, BeaconConfig


def read_beacon(source: Mapping[str, Any]) -> dict[str, Any]:
    given = {
        name.removeprefix(BEACON): value
        for name, value in source.items()
        if name.startswith(BEACON) and value is not None
    }
    if not given:
        return {}
    rope = rope_parameters(source)
    defaults = {
        "stride": 1024,
        "param": [],
        "trained_ratios": given.get("ratio", BeaconConfig().ratio),
        "authors_yarn": "beta_fast" not in rope,  # their code has its own YaRN, which reads the factor and nothing else
    }
    beacon = defaults | given
    if beacon["stride"] == beacon.get("window", 1024):  # so that it follows an override of the window
        beacon["stride"] = None
    yarn = beacon["authors_yarn"] and rope["rope_type"] == "yarn"
    return {"beacon": beacon} | ({"rope_original_length": None} if yarn else {})


def write_beacon(beacon: BeaconConfig | None) -> dict[str, Any]:
    if beacon is None:
        return {}
    warnings.warn(
        "transformers has no class for beacons, and will load the base model alone. "
        "The folder holds them too, as the Activation Beacon authors' code stores them.",
        stacklevel=1,
    )
    return {BEACON + name: value for name, value in (beacon.to_dict() | {"stride": beacon.step}).items()}
