"""Packages that only some features need."""

from importlib import import_module
from typing import Any

from longctx.errors import ResourceError


def import_extra(package: str, extra: str, feature: str) -> Any:
    try:
        return import_module(package)
    except ModuleNotFoundError as error:
        raise ResourceError(
            f"{feature} needs {error.name or package}, which is not installed. Run `pip install 'longctx[{extra}]'`."
        ) from None
