"""Fetching files from the Hugging Face Hub."""

import glob
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from longctx.errors import CheckpointError

# Opening a model takes several fetches. Once one has had no answer, the others look in the cache first.
_SECONDS_OF_SILENCE, _silent_until = 60, 0.0


def looks_like_hub_id(name: str) -> bool:
    """A name such as `gpt2` or `owner/model`, unless it starts in a folder here, as a mistyped path would."""
    shaped = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) is not None
    return shaped and not Path(name.partition("/")[0]).exists()


@dataclass(frozen=True)
class Hub:
    cache_dir: Path | None = None
    revision: str | None = None
    token: str | None = field(default=None, repr=False)

    def fetch(self, repo: str, names: Sequence[str]) -> Path:
        """Download those of the files that the repository has, unless they are cached, and return their folder."""
        from huggingface_hub import snapshot_download

        patterns = [glob.escape(name) for name in names]
        where: dict[str, Any] = {"revision": self.revision, "cache_dir": self.cache_dir, "token": self.token}
        download = partial(snapshot_download, repo, allow_patterns=patterns, tqdm_class=_bar_for_downloads(), **where)
        if time.monotonic() < _silent_until:
            with suppress(OSError):
                return Path(download(local_files_only=True))
        try:
            with _timeouts():
                return Path(download())
        except Exception as error:  # the client lets those of its HTTP library and of its parsers through
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            if isinstance(error, JSONDecodeError):
                with suppress(OSError):
                    return Path(download(local_files_only=True))
                cause = "a web page came in its place, as from a network that wants you to sign in."
            message = _not_fetched(repo, error, cause)
            raise CheckpointError(message.replace(self.token, "<token>") if self.token else message) from None


@contextmanager
def _timeouts() -> Iterator[None]:
    """Give every request a timeout. The client has none for a model's list of files, and uses its cache after one."""
    from huggingface_hub import constants, get_session

    global _silent_until
    hooks, unanswered = get_session().event_hooks, set()

    def send(request: Any) -> None:
        limits = request.extensions.get("timeout", {})
        request.extensions["timeout"] = {name: x or constants.HF_HUB_ETAG_TIMEOUT for name, x in limits.items()}
        unanswered.add(request)

    def receive(response: Any) -> None:
        unanswered.discard(response.request)

    hooks["request"].append(send)
    hooks["response"].append(receive)
    try:
        yield
    finally:
        hooks["request"].remove(send)
        hooks["response"].remove(receive)
        if unanswered:
            _silent_until = time.monotonic() + _SECONDS_OF_SILENCE


def _not_fetched(repo: str, error: Exception, cause: str) -> str:
    """Word the failure. The name may be a mistyped folder, and the Hub answers alike for unknown and private ones."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    missing = f"There is no such folder as {repo} in {Path.cwd()}"
    if isinstance(error, GatedRepoError):
        reason = f" The Hub says: {error.server_message}" if error.server_message else ""
        return f"{repo} is gated. Accept its terms on the Hugging Face Hub, and set HF_TOKEN.{reason}"
    if isinstance(error, RepositoryNotFoundError) and "/" not in repo:
        return f"{missing}. Check the path, or give a Hugging Face id as OWNER/NAME."
    if isinstance(error, RepositoryNotFoundError):
        return f"{missing}, and no such model on the Hugging Face Hub. Check the name. If it is private, set HF_TOKEN."
    return f"{missing}, and the Hugging Face Hub did not give it: {cause}\nCheck the name, revision and network."


def _bar_for_downloads() -> Any:
    """The client draws its bars for cached files too. These stay hidden until a byte has arrived."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        downloading = False

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"leave": False})

        def display(self, *arguments: Any, **options: Any) -> bool:
            Bar.downloading |= self.unit == "B" and self.n > 0
            return Bar.downloading and bool(super().display(*arguments, **options))

    return Bar
