"""Hugging Face, and its usual cache on this machine."""

import glob
import hashlib
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import httpx2
import huggingface_hub as hf
from filelock import FileLock
from huggingface_hub import constants, errors
from platformdirs import user_cache_path
from tqdm import tqdm

from runner.errors import RunnerError
from runner.models.external import lm_studio_copy
from runner.models.filenames import is_weights, list_folder
from runner.models.progress import Progress, format_size

_TIMEOUT = 30  # seconds
_RETRIES, _RETRY_SECONDS = 5, 0.5  # in a row, of a download that gets no further


def list_repo(repo: str) -> dict[str, int]:
    """Each file's size, by its name."""
    with _explained(repo):
        api = hf.HfApi()
        # The listing retries for half a minute; this tells at once that there is no network.
        api.model_info(repo, timeout=_TIMEOUT)
        entries = api.list_repo_tree(repo, recursive=True)
        return {entry.path: entry.size for entry in entries if isinstance(entry, hf.RepoFile)}


def snapshots(repo: str) -> Iterator[tuple[Path, list[str]]]:
    """Cached revisions, newest first, each with the files that it has when complete. No network.

    LM Studio's copy of the repo comes last.
    """
    found = (storage(repo) / "snapshots").glob("*")
    for folder in sorted(found, key=lambda path: path.stat().st_mtime, reverse=True):
        try:
            names = [file.path for file in hf.get_cached_repo_tree(repo, revision=folder.name)]
        except errors.CachedRepoTreeNotFoundError:  # fetched by a tool that keeps no listing
            names = list_folder(folder)
        yield folder, names
    if copy := lm_studio_copy(repo):
        yield copy, list_folder(copy)


def download(repo: str, names: Collection[str], progress: Progress, refresh: bool) -> Path:
    """Return the snapshot that holds these files. `progress` counts the weights alone."""
    with _explained(repo):
        weights = [_Blob(repo, name) for name in names if is_weights(name)]
        done, total = 0, sum(blob.size for blob in weights)
        for blob in weights if refresh else ():
            blob.remove_if_damaged()
        _check_disk(repo, sum(blob.missing for blob in weights))
        for blob in weights:
            blob.download(lambda count, done=done: progress(done + count, total, "downloading"))
            done += blob.size
        quiet = _tqdm_class(lambda _: None)
        new = [n for n in names if not (is_weights(n) or hf.try_to_load_from_cache(repo, n))]
        for name in names:
            if refresh and not is_weights(name):
                hf.hf_hub_download(repo, name, force_download=True, tqdm_class=quiet)
        patterns = [glob.escape(name) for name in names]
        folder = Path(hf.snapshot_download(repo, allow_patterns=patterns, tqdm_class=quiet))
        _record(*(folder / name for name in new), *(folder / b.name for b in weights if b.is_new))
        return folder


def was_downloaded(path: Path) -> bool:
    """Whether Tutti put this file in the cache, and no other program has replaced it since."""
    try:
        return _record_of(path).stat().st_mtime_ns >= path.stat().st_mtime_ns
    except OSError:
        return False


def unlinked_blobs(repo: str) -> list[Path]:
    """What downloads that did not finish have left."""
    linked = {path.resolve() for path in (storage(repo) / "snapshots").rglob("*")}
    blobs = sorted((storage(repo) / "blobs").glob("*"))
    return [path for path in blobs if path.is_file() and path.resolve() not in linked]


def _record(*paths: Path) -> None:
    with suppress(OSError):  # without a record, `runner rm` only asks once more
        for path in filter(Path.exists, paths):
            _record_of(path).parent.mkdir(parents=True, exist_ok=True)
            _record_of(path).touch()


def _record_of(path: Path) -> Path:
    """An empty file, named after where the data is."""
    name = hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]
    return user_cache_path("tutti") / "downloaded" / f"v1-{name}"


class _Blob:
    """A large file, put where the library will find it, since its own downloads do not resume."""

    def __init__(self, repo: str, name: str) -> None:
        self._repo, self.name, self._url = repo, name, hf.hf_hub_url(repo, name)
        remote = hf.get_hf_file_metadata(self._url)
        self.size, self._etag = remote.size or 0, remote.etag or ""
        self._path = storage(repo) / "blobs" / self._etag
        self._partial = self._path.with_suffix(".incomplete")
        self._link = storage(repo) / "snapshots" / str(remote.commit_hash) / name
        self.is_new = not (self._path.exists() or self._link.exists())

    @property
    def missing(self) -> int:
        """Bytes that are not on disk yet."""
        copies = (self._path, self._link, self._partial)
        return max(0, self.size - max(c.stat().st_size if c.is_file() else 0 for c in copies))

    def remove_if_damaged(self) -> None:
        for copy in (self._path, self._link) if self._etag.isalnum() and self.size else ():
            if copy.exists() and not self._is_intact(copy):
                copy.unlink()

    def download(self, report: Callable[..., None]) -> None:
        try:
            self._download(report)
        finally:
            if self.is_new:
                _record(self._partial, self._path, self._link)

    def _download(self, report: Callable[..., None]) -> None:
        if not self._etag.isalnum() or not 0 < self.size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
            # Only the library can fetch this one.
            hf.hf_hub_download(self._repo, self.name, tqdm_class=_tqdm_class(report))
            return
        locks = Path(constants.HF_HUB_CACHE, ".locks", storage(self._repo).name)
        with FileLock(locks / f"{self._etag}.lock"):
            if self._path.exists() or self._link.exists():
                return report(self.size)
            with self._partial.open("ab") as file:
                self._append_rest(file, report)
            if not self._is_intact(self._partial):
                self._partial.unlink()
                raise RunnerError(f"{self.name} was damaged on its way: run the command again")
            self._partial.replace(self._path)

    def _append_rest(self, file: BinaryIO, report: Callable[[int], None]) -> None:
        token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else hf.get_token()
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        timeout, failures = constants.HF_HUB_DOWNLOAD_TIMEOUT, 0
        report(file.tell())
        while (start := file.tell()) < self.size:
            if failures > _RETRIES:
                raise OSError("the connection keeps breaking")
            time.sleep(failures * _RETRY_SECONDS)
            asked = headers | ({"Range": f"bytes={start}-"} if start else {})
            request = hf.get_session().stream("GET", self._url, headers=asked, timeout=timeout)
            with suppress(httpx2.TransportError), request as response:
                if response.status_code not in (408, 429):
                    hf.hf_raise_for_status(response)
                    if response.status_code != 206:  # the server ignored the range
                        file.seek(file.truncate(0))
                    for chunk in response.iter_bytes(constants.DOWNLOAD_CHUNK_SIZE):
                        file.write(chunk)
                        report(file.tell())
            failures = 0 if file.tell() > start else failures + 1

    def _is_intact(self, path: Path) -> bool:
        if len(self._etag) != 64:  # only a file in large-file storage is tagged with its SHA-256
            return path.stat().st_size == self.size
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self._etag


def _check_disk(repo: str, needed: int) -> None:
    (blobs := storage(repo) / "blobs").mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(blobs).free) < needed:
        raise RunnerError(
            f"{repo} needs {format_size(needed)} and {constants.HF_HUB_CACHE} has "
            f"{format_size(free)} free: make room, or set HF_HOME to a larger disk"
        )


def _tqdm_class(report: Callable[[int], None]) -> Any:
    """The library reports progress only to a bar. This one draws nothing."""

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **settings: Any) -> None:
            settings["disable"] = True
            super().__init__(*args, **settings)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            report(int(self.n))

    return Bar


def storage(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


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
