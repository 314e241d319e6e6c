"""From the name of an eviction method to the method."""

from inspect import isabstract

from longctx.errors import ConfigError
from longctx.models.eviction.config import KVZIP, EvictionConfig
from longctx.models.eviction.kvzip import KVzip
from longctx.models.eviction.learned import Learned
from longctx.models.eviction.method import Eviction
from longctx.system.imports import import_named

SETTING = "model.eviction.method"


def method_for(config: EvictionConfig) -> Eviction:
    if (path := config.import_path) is None:
        return KVzip() if config.method == KVZIP else Learned()
    kind = import_named(SETTING, path, Eviction)  # type: ignore[type-abstract]
    if isabstract(kind):
        raise ConfigError(f"{SETTING}={path} does not say how to score a token. Give it a method `score(self, layer)`.")
    return kind()
