"""Nodes and workers that were turned away, so that the operator can see why."""

import logging
import time
from dataclasses import dataclass

import grpc

log = logging.getLogger(__name__)

_KEPT = 50
_SHOWN_SECONDS = 300.0


class JoinError(Exception):
    def __init__(self, status: grpc.StatusCode, reason: str, node: str = "") -> None:
        super().__init__(reason)
        self.status = status
        self.reason = reason
        self.node = node


@dataclass
class Refusal:
    node: str  # empty if it was refused before it could say
    address: str
    reason: str
    time: float  # of the last attempt, in Unix seconds
    attempts: int = 1


class Refusals:
    def __init__(self) -> None:
        self._refusals: dict[tuple[str, str, str], Refusal] = {}

    def add(self, error: JoinError, address: str) -> None:
        """A node that keeps trying is logged once."""
        key = (error.node, address, error.reason)
        earlier = self._refusals.pop(key, None)
        refusal = self._refusals[key] = Refusal(*key, time.time())
        if earlier is not None and refusal.time - earlier.time < _SHOWN_SECONDS:
            refusal.attempts += earlier.attempts
        else:
            fields = {"node": error.node, "address": address, "reason": error.reason}
            log.warning("refused a node", extra={"fields": fields})
        if len(self._refusals) > _KEPT:
            del self._refusals[next(iter(self._refusals))]

    def forget(self, node: str) -> None:
        """A node of this name has joined. If it is still refused anything, that will recur."""
        self._refusals = {key: each for key, each in self._refusals.items() if each.node != node}

    def recent(self) -> list[Refusal]:
        since = time.time() - _SHOWN_SECONDS
        return [refusal for refusal in reversed(self._refusals.values()) if refusal.time > since]
