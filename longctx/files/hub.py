"""Fetching files from the Hugging Face Hub."""

import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from longctx.errors import CheckpointError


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
        from huggingface_hub.errors import HfHubHTTPError, HFValidationError

        try:
            folder = snapshot_download(
                repo,
                revision=self.revision,
                cache_dir=self.cache_dir,
                token=self.token,
                allow_patterns=[glob.escape(name) for name in names],
                tqdm_class=_bar_for_downloads(),
            )
        except (OSError, HfHubHTTPError, HFValidationError) as error:
            cause = str(error).strip().partition("\n")[0]
            if self.token:
                cause = cause.replace(self.token, "<token>")
            raise CheckpointError(_not_fetched(repo, error, cause)) from None
        return Path(folder)


def _not_fetched(repo: str, error: Exception, cause: str) -> str:
    """The name is as likely a mistyped folder as a model, and to the Hub an unknown model is a private one."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    missing = f"There is no such folder as {repo} in {Path.cwd()}"
    if isinstance(error, GatedRepoError):
        return f"{repo} is gated. Accept its terms on the Hugging Face Hub, and set HF_TOKEN."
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
