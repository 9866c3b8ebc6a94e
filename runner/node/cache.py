"""Opens a worker's RAM and disk tiers."""

import hashlib
from importlib.metadata import version

from runner.engines import kv_layout
from runner.engines.interface import Engine
from runner.engines.machine import host_memory
from runner.models.files import ModelFiles
from runner.models.metadata import weight_files
from runner.node.messages import WorkerConfig
from runner.scheduler.tiers.disk import DiskTier
from runner.scheduler.tiers.store import CacheStore

_RAM_SHARE = 32
_LIBRARIES = {"llamacpp": ["llama-cpp-python"], "mlx": ["mlx", "mlx-lm", "mlx-vlm"]}


def open_store(config: WorkerConfig, engine: Engine) -> CacheStore | None:
    """None if both tiers are off, or the engine cannot export this model's state."""
    settings, capabilities = config.cache, engine.capabilities
    ram = host_memory()[0] // _RAM_SHARE if settings.ram_bytes is None else settings.ram_bytes
    disk = None
    if not capabilities.exports:
        return None
    if settings.folder and settings.disk_bytes:
        identity = weights_identity(config.engine, config.files)
        disk = DiskTier(settings.folder, identity, settings.disk_bytes)
    return CacheStore(ram, disk, capabilities.trims_anywhere) if ram or disk else None


def weights_identity(engine: str, files: ModelFiles) -> str:
    """Changes with anything that could change the state: the files, and the code that runs them.

    A file's contents would take too long to read. Its status changes whenever they do.
    """
    paths = [*weight_files(files.path), *sorted(files.path.glob("*config.json"))]
    states = [path.stat() for path in filter(None, [*paths, files.projector])]
    described = (
        kv_layout.VERSION,
        [version(library) for library in _LIBRARIES[engine]],
        [(state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in states],
    )
    return hashlib.sha256(repr(described).encode()).hexdigest()[:24]
