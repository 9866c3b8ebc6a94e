"""Divides a node's memory among its models."""

from collections.abc import Container, Mapping

from runner.engines.machine import Device
from runner.errors import RunnerError
from runner.models.progress import format_size
from runner.node.model_store import StoredModel


class MemoryBudget:
    """Free memory plays no part, so that a model gets the same context at every start."""

    def __init__(
        self,
        limit: int | None,
        devices: Mapping[str, Device],
        models: Mapping[str, StoredModel],
        loaded: Container[str],
    ) -> None:
        # By engine: on a Mac, MLX has Metal's part of the memory, and llama.cpp all of it.
        self._limits = {engine: limit or device.memory_total for engine, device in devices.items()}
        self.total = max(self._limits.values())
        self._models = models
        self._loaded = loaded

    @property
    def free(self) -> int:
        """Negative if the operator named more than fits."""
        return self.total - sum(m.need for name, m in self._models.items() if name in self._loaded)

    def fits(self, model: StoredModel) -> bool:
        return model.named or model.need <= self._limit(model)

    def check_fit(self, model: StoredModel) -> None:
        if not self.fits(model):
            raise RunnerError(
                f"{model.spec.name} needs {format_size(model.need)} and this node has "
                f"{format_size(self._limit(model))}: use a larger node, or raise --memory"
            )

    def share(self, model: StoredModel) -> int:
        """Its need, and an even part of what the named and the loaded models leave."""
        models = self._models.items()
        needs = [m.need for name, m in models if m is model or m.named or name in self._loaded]
        share = model.need + max(self.total - sum(needs), 0) // len(needs)
        # The operator may name a model whose weights alone are larger.
        limit = self._limit(model)
        return min(share, limit) if model.info.size_bytes < limit else share

    def _limit(self, model: StoredModel) -> int:
        return self._limits.get(model.spec.engine, self.total)
