"""The models that a node has on disk, or could pull. Commands can name nothing else."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from runner.errors import RunnerError
from runner.models.files import ModelFiles, explaining_draft, fetch, local_files, stored_path
from runner.models.fit import known_need, memory_need
from runner.models.progress import show_progress
from runner.models.resolve import resolve_profile
from runner.models.spec import ModelSpec
from runner.node.tasks import in_background, running
from tutti_proto.cluster_pb2 import ModelInfo

log = logging.getLogger(__name__)

_RESCAN_SECONDS = 15.0
_PROGRESS_SECONDS = 0.5
# Clients retry a 503, and each try would unload a working model again.
_RETRY_SECONDS = 60.0


class _PullStopped(Exception):
    """Ends a download's thread at its next report of progress."""


@dataclass
class StoredModel:
    spec: ModelSpec
    info: ModelInfo
    need: int = 0
    named: bool = False  # by the operator, so it counts as fitting
    files: ModelFiles | None = None
    error: str = ""
    pulling: asyncio.Task[None] | None = None
    progress: tuple[int, int, str] = (0, 0, "")  # while pulling: bytes done, in all, and the stage
    failed_at: float = -math.inf  # when these files last failed to load
    _stamp: list[tuple[int, int]] = field(default_factory=list)

    @classmethod
    def of(cls, spec: ModelSpec, named: bool) -> "StoredModel":
        """Blocks. For a named model, raises RunnerError if its source is wrong."""
        need = memory_need(spec) if named else known_need(spec) or 0
        return cls(spec, ModelInfo(name=spec.name), need, named)

    @property
    def has_just_failed(self) -> bool:
        return time.monotonic() - self.failed_at < _RETRY_SECONDS

    def fetch(self, stopped: threading.Event | None = None) -> None:
        """Download and convert whatever is missing. Blocks."""
        with show_progress(self.spec.name) as show:

            def report(done: int, total: int, stage: str) -> None:
                if stopped and stopped.is_set():
                    raise _PullStopped
                self.progress = (done, total, stage)
                show(done, total, stage)

            self.set_files(fetch(self.spec, report))

    def check_files(self) -> None:
        """Raises RunnerError unless they are all there, and whole. Blocks."""
        spec = self.spec
        try:
            if files := local_files(spec):
                if files != self.files or _stamp_of(files) != self._stamp:
                    self.set_files(files)
                return
        except OSError as error:
            raise RunnerError(f"cannot read {error.filename}: {error.strerror}") from error
        stored_path(spec)  # for a path, this says what it lacks
        if spec.draft_spec:
            with explaining_draft(spec):
                stored_path(spec.draft_spec)
        cure = f"run `runner pull {spec.card.name if spec.card else spec.source}` there"
        raise RunnerError(f"{spec.name} is not on this node's disk: {cure}")

    def set_files(self, files: ModelFiles) -> None:
        """Reads the model's metadata, so it belongs off the event loop."""
        self.info = files.describe(resolve_profile(files))
        self.need, self.files, self.error = memory_need(self.spec), files, ""
        self._stamp, self.failed_at = _stamp_of(files), -math.inf


def _stamp_of(files: ModelFiles) -> list[tuple[int, int]]:
    """Changes when any of the files does."""
    states = [path.stat() for path in (*files.weight_files, *files.path.glob("*.json"))]
    return [(state.st_size, state.st_ctime_ns) for state in states]


class ModelStore:
    def __init__(self, catalog: Iterable[ModelSpec]) -> None:
        self.models = {spec.name: StoredModel.of(spec, named=False) for spec in catalog}

    def add(self, spec: ModelSpec) -> None:
        """Add a model that the operator named, in place of the catalog's of that name. Blocks.

        One that must be pulled first is left for later, when the cluster can see its progress.
        """
        model = StoredModel.of(spec, named=True)
        if local_files(spec):
            model.fetch()
        self.models[spec.name] = model

    def get(self, name: str) -> StoredModel:
        if name not in self.models:
            raise RunnerError(f"this node has no model {name!r}; it has {', '.join(self.models)}")
        return self.models[name]

    def pull(self, model: StoredModel, changed: Callable[[], None]) -> None:
        """Also for one that has failed, whose files may be gone."""
        if (model.error or not model.files) and not model.pulling:

            def ended(_: object) -> None:
                model.pulling, model.progress = None, (0, 0, "")
                changed()

            model.error, model.pulling = "", asyncio.create_task(self._pull(model, changed))
            model.pulling.add_done_callback(ended)
            changed()

    @staticmethod
    async def stop_pull(model: StoredModel) -> None:
        if task := model.pulling:
            log.info("stopped pulling %s", model.spec.name)
            task.cancel()
            await asyncio.wait([task])

    async def watch(self, changed: Callable[[], None]) -> None:
        """Notice what is on disk, also after a `runner pull` or `rm` in another terminal."""
        while True:
            for model in [m for m in self.models.values() if not m.named]:
                if not model.pulling and await in_background(rescan, model):
                    changed()
            await asyncio.sleep(_RESCAN_SECONDS)

    @staticmethod
    async def _pull(model: StoredModel, changed: Callable[[], None]) -> None:
        stopped = threading.Event()
        try:
            async with running(in_background(model.fetch, stopped)) as fetching:
                while not fetching.done():
                    await asyncio.wait([fetching], timeout=_PROGRESS_SECONDS)
                    changed()
                fetching.result()
        except (RunnerError, OSError) as error:
            model.error = str(error)
            if not model.named:  # that ends the node, with the same words
                log.error("cannot pull %s: %s", model.spec.name, error)
        finally:
            stopped.set()


def rescan(model: StoredModel) -> bool:
    """Returns whether its files have come or gone. Blocks."""
    before = model.files
    try:
        if before and not before.path.exists():
            model.files = None
        elif not before and (files := local_files(model.spec)):
            model.set_files(files)
    except (RunnerError, OSError) as error:
        model.error = str(error)
    return model.files is not before
