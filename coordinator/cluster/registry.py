"""The cluster's nodes and workers, and the models that they serve or could load."""

import time
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from coordinator.cluster.members import Node, Worker
from coordinator.cluster.pool import WorkerPool, combined
from coordinator.errors import ApiError
from coordinator.settings import Settings
from tutti_proto import cluster_pb2 as pb
from tutti_proto.cluster_pb2 import ModelInfo, Offer

MAX_NAME = 255
LATEST = ":latest"  # Ollama's clients add it to a name without a tag
# For this long after its last node has gone, a model's requests wait instead of getting a 404.
_DEPARTED_SECONDS = 600.0
# Running nodes find a restarted coordinator within this time, but not all at once.
_REJOIN_SECONDS = 2.0


class Registry:
    def __init__(self, settings: Settings) -> None:
        self.nodes: dict[str, Node] = {}
        self.pools: dict[str, WorkerPool] = {}
        self.aliases = settings.aliases  # a reload replaces them
        self._settings = settings
        self._started = time.monotonic()
        self._has_served = False
        self._departed: dict[str, tuple[ModelInfo, float]] = {}

    def pool(self, model: str) -> WorkerPool:
        if model not in self.pools:
            self.pools[model] = WorkerPool(model, self._settings.cache_transfer)
        return self.pools[model]

    def workers_on(self, node: str) -> list[Worker]:
        return [pool.workers[node] for pool in self.pools.values() if node in pool.workers]

    def check_serves(self, node: str, model: str) -> None:
        """Raises ApiError unless the node takes requests for the model now."""
        nodes = sorted(worker.node for worker in self.pool(model).serving())
        if node not in nodes:
            message = (
                f"No node named {node[:MAX_NAME]!r} is serving {model!r}. "
                f"Those that are: {', '.join(nodes) or 'none'}."
            )
            raise ApiError(404, message, code="node_not_found")

    def note_departure(self, model: ModelInfo) -> None:
        self._departed[model.name] = (model, time.monotonic())
        self._has_served = True

    def prune(self) -> None:
        since = time.monotonic() - _DEPARTED_SECONDS
        self._departed = {name: each for name, each in self._departed.items() if each[1] > since}
        for name, pool in list(self.pools.items()):
            if not (pool.workers or pool.queue or name in self._departed):
                del self.pools[name]

    def offers(self, model: str) -> list[tuple[Node, Offer]]:
        """The nodes that have the model's weights."""
        offers = ((node, node.offers.get(model)) for node in self.nodes.values())
        return [(node, offer) for node, offer in offers if offer and _has_weights(offer)]

    def find(self, name: str) -> ModelInfo | None:
        """The model as its workers serve it or, with none loaded, as nodes offer it."""
        pool = self.pools.get(name)
        if pool is not None and pool.workers:
            return pool.info
        offered = [offer.model for _, offer in self.offers(name)]
        return combined(offered) if offered else None

    def models(self) -> list[ModelInfo]:
        return [model for name in sorted(self._names()) if (model := self.find(name))]

    def _names(self) -> set[str]:
        offered = {name for node in self.nodes.values() for name in node.offers}
        names = offered | self.pools.keys() | self._departed.keys()
        return {name for name in names if not self._is_hidden(name)}

    def _is_hidden(self, name: str) -> bool:
        """An alias wins over a model that was only found among another program's downloads."""
        offers = self.offers(name) if self.aliases else []
        if not offers or not all(offer.program and not offer.named for _, offer in offers):
            return False
        targets = (_folded(served) for _, served in self.aliases)
        return self._aliased(name) is not None and _folded(name) not in targets

    def loaded(self) -> set[str]:
        return {name for name, pool in self.pools.items() if pool.workers}

    def ready(self) -> bool:
        """Whether a model runs or, with none on its first start, could be loaded on request."""
        if any(pool.serving() for pool in self.pools.values()):
            return True
        nodes = [node for node in self.nodes.values() if not node.report.draining]
        offers = [o for node in nodes for o in node.offers.values() if _has_weights(o)]
        # After the first load, requests wait for one, so a load balancer should still send them.
        idle = all(offer.state == pb.OFFER_STATE_ON_DISK or offer.unloading for offer in offers)
        return (idle or self._has_served) and any(o.fits and not o.error for o in offers)

    def known(self, name: str) -> ModelInfo | None:
        departed = self._departed.get(name)
        return self.find(name) or (departed[0] if departed else None)

    def resolve(self, name: str, listed: Callable[[str], bool] = bool) -> ModelInfo:
        """While `starting`, any name passes. Raises ApiError, which names the `listed` models."""
        if (model := self.known(name)) and not self._is_hidden(name):
            return model
        target = self.target(name)
        if model := self.known(target):
            return model
        if self.starting():
            return ModelInfo(name=target.removesuffix(LATEST))
        raise self.unknown(name, target, listed)

    def target(self, name: str, others: Iterable[str] = ()) -> str:
        """The model that a name means, among the known ones and `others`. It may not exist.

        An exact name wins, then an exact alias, another spelling of a name, and a pattern.
        """
        names = {each for each in self._names() if self.known(each)}
        names.update(others)
        if name in names:
            return name
        target = next((served for pattern, served in self.aliases if pattern == name), None)
        if target is None and (found := _spelt_as(name, names)):
            return found
        target = target or self._aliased(name) or name
        return _spelt_as(target, names) or target

    def spelling(self, name: str) -> str | None:
        """The known name that differs at most in letter case or `:latest`. Raises ApiError."""
        return _spelt_as(name, {each for each in self._names() if self.known(each)})

    def _aliased(self, name: str) -> str | None:
        spellings = (_folded(name), _folded(name) + LATEST)
        spelt = (served for pattern, served in self.aliases if _folded(pattern) == _folded(name))
        exact = (served for pattern, served in self.aliases if fnmatchcase(name, pattern))
        loose = (
            served
            for pattern, served in self.aliases
            if any(fnmatchcase(spelling, pattern.casefold()) for spelling in spellings)
        )
        return next(spelt, None) or next(exact, None) or next(loose, None)

    def starting(self) -> bool:
        """Whether the first nodes may still be on their way, so that any name may yet be good."""
        age = time.monotonic() - self._started
        if age >= self._settings.queue_timeout:
            return False
        return age < _REJOIN_SECONDS or not (self._departed or self.models())

    def unknown(self, name: str, target: str, listed: Callable[[str], bool] = bool) -> ApiError:
        alias = "" if target == name else f", an alias of {target!r},"
        names = ", ".join(model.name for model in self.models() if listed(model.name))
        cure = f"Known models: {names}." if names else "No node has joined with a model yet."
        message = f"The model {name[:MAX_NAME]!r}{alias} does not exist. {cure}"
        return ApiError(404, message, field="model", code="model_not_found")


def _folded(name: str) -> str:
    return name.strip().casefold().removesuffix(LATEST)


def _spelt_as(name: str, names: set[str]) -> str | None:
    """The one of `names` that differs only in letter case or `:latest`. Raises ApiError."""
    for spelling in (name, name.removesuffix(LATEST), name + LATEST):
        if spelling in names:
            return spelling
    found = sorted(each for each in names if _folded(each) == _folded(name))
    if len(found) > 1:
        message = (
            f"model: {name[:MAX_NAME]!r} could mean {' or '.join(map(repr, found))}, which differ "
            "only in letter case. Write one of them exactly."
        )
        raise ApiError(400, message, field="model", code="model_ambiguous")
    return found[0] if found else None


def _has_weights(offer: Offer) -> bool:
    return offer.state not in (pb.OFFER_STATE_PULLING, pb.OFFER_STATE_ABSENT)
