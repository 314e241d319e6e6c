"""Where Numba keeps compiled code."""

import atexit
import logging
import shutil
from pathlib import Path
from tempfile import TemporaryFile, mkdtemp

log = logging.getLogger(__name__)


def ensure_cache_folder(sources: Path) -> None:
    """Numba refuses to compile if it can write neither beside the `sources` nor in the user's cache folder."""
    from numba import config
    from numba.misc.appdirs import AppDirs

    folders = [config.CACHE_DIR, sources / "__pycache__", AppDirs("numba", appauthor=False).user_cache_dir]
    if not any(_is_writable(Path(folder)) for folder in folders if folder):
        log.warning("No cache folder is writable, so the CPU kernels are compiled at every start. Set NUMBA_CACHE_DIR.")
        config.CACHE_DIR = mkdtemp(prefix="longctx-numba-")
        atexit.register(shutil.rmtree, config.CACHE_DIR, ignore_errors=True)


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True
