"""Where results that can be made again are kept."""

import os
from pathlib import Path


def cache_root(chosen: str | None = None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "longctx"
    return Path(chosen or os.environ.get("LONGCTX_CACHE") or default).expanduser()
