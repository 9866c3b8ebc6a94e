"""Hugging Face, and its usual cache on this machine."""

import glob
import hashlib
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import httpx2
import huggingface_hub as hf
from filelock import FileLock
from huggingface_hub import constants, errors
from huggingface_hub.file_download import http_get, repo_folder_name
from huggingface_hub.utils._headers import build_hf_headers
from huggingface_hub.utils.tqdm import tqdm

from runner.errors import RunnerError
from runner.models.layout import is_weights, list_folder
from runner.models.sizes import format_size

_PATIENCE = 30  # seconds


def list_repo(repo: str) -> dict[str, int]:
    """Each file's size, by its name."""
    with _explained(repo):
        api = hf.HfApi()
        # The listing retries for half a minute; this tells at once that there is no network.
        api.model_info(repo, timeout=_PATIENCE)
        entries = api.list_repo_tree(repo, recursive=True)
        return {entry.path: entry.size for entry in entries if isinstance(entry, hf.RepoFile)}


def snapshots(repo: str) -> Iterator[tuple[Path, list[str]]]:
    """Cached revisions, newest first, each with the files that it has when whole. No network."""
    with _explained(repo):
        found = list((_storage(repo) / "snapshots").glob("*"))
    for folder in sorted(found, key=lambda path: path.stat().st_mtime, reverse=True):
        try:
            names = [file.path for file in hf.get_cached_repo_tree(repo, revision=folder.name)]
        except errors.CachedRepoTreeNotFoundError:  # fetched by a tool that keeps no listing
            names = list_folder(folder)
        yield folder, names


def download(
    repo: str, names: Collection[str], advance: Callable[[int], None], refresh: bool
) -> Path:
    """Return the snapshot that holds these files. `advance` is told of each batch of bytes."""
    with _explained(repo):
        for name in filter(is_weights, names):
            _download_blob(repo, name, advance, refresh)
        for name in names:
            if refresh and not is_weights(name):
                hf.hf_hub_download(repo, name, force_download=True, tqdm_class=_Quiet)
        patterns = [glob.escape(name) for name in names]
        return Path(hf.snapshot_download(repo, allow_patterns=patterns, tqdm_class=_Quiet))


def _download_blob(repo: str, name: str, advance: Callable[[int], None], refresh: bool) -> None:
    """Put a large file where the library will find it. Its own downloads cannot be resumed."""
    url = hf.hf_hub_url(repo, name)
    remote = hf.get_hf_file_metadata(url)
    size, etag = remote.size or 0, remote.etag or ""
    if not etag.isalnum() or not 0 < size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
        # Only the library can fetch this one.
        hf.hf_hub_download(repo, name, tqdm_class=_reporting_to(advance))
        return
    blob = _storage(repo) / "blobs" / etag
    linked = _storage(repo) / "snapshots" / str(remote.commit_hash) / name
    partial = blob.with_name(f"{etag}.incomplete")
    blob.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(Path(constants.HF_HUB_CACHE, ".locks", _storage(repo).name, f"{etag}.lock")):
        for copy in (blob, linked):
            if refresh and copy.exists() and not _is_intact(copy, size, etag):
                copy.unlink()
        if blob.exists() or linked.exists():
            return advance(size)
        with partial.open("ab") as file:
            if (have := file.tell()) > size:
                have = file.truncate(0)
            if (free := shutil.disk_usage(blob.parent).free) < size - have:
                raise RunnerError(
                    f"{name} needs {format_size(size - have)} and {constants.HF_HUB_CACHE} has "
                    f"{format_size(free)} free: make room, or set HF_HOME to a larger disk"
                )
            if have == size:
                advance(size)
            http_get(
                url,
                file,
                resume_size=have,
                headers=build_hf_headers(),
                expected_size=size,
                tqdm_class=_reporting_to(advance),
            )
        if not _is_intact(partial, size, etag):
            partial.unlink()
            raise RunnerError(f"{name} was damaged on its way here: run the command again")
        partial.replace(blob)


def _is_intact(path: Path, size: int, etag: str) -> bool:
    if len(etag) != 64:  # only a file in large-file storage is tagged with its SHA-256
        return path.stat().st_size == size
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == etag


class _Quiet(tqdm):
    def __init__(self, *args: Any, **settings: Any) -> None:
        cast(Any, super()).__init__(*args, **{**settings, "disable": True})


def _reporting_to(advance: Callable[[int], None]) -> type[tqdm]:
    class Reporter(_Quiet):
        def __init__(self, **settings: Any) -> None:
            super().__init__(**settings)
            advance(settings.get("initial", 0))

        def update(self, n: float | None = 1) -> None:
            advance(int(n or 0))

    return Reporter


def _storage(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise RunnerError(
            f"{repo} is gated: accept its terms at {constants.ENDPOINT}/{repo}, then set HF_TOKEN"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise RunnerError(
            f"{repo} is neither a folder here nor a repo on Hugging Face: check its spelling, "
            "or set HF_TOKEN if it is private"
        ) from error
    except errors.OfflineModeIsEnabled as error:
        raise RunnerError(
            f"{repo} is not wholly on disk: unset HF_HUB_OFFLINE to get it"
        ) from error
    except errors.HfHubHTTPError as error:
        raise RunnerError(
            f"Hugging Face answered {error.response.status_code} for {repo}: "
            "check the name and HF_TOKEN, or try again later"
        ) from error
    except (httpx2.HTTPError, OSError) as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise RunnerError(
            f"cannot download {repo} from {constants.ENDPOINT} ({cause}): "
            "run the command again to resume"
        ) from error
