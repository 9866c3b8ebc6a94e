"""What HTTP routes work with."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from coordinator.cluster import Cluster
from coordinator.security.access import Access
from coordinator.security.key_ring import KeyRing
from coordinator.settings import Settings
from coordinator.store import Store


@dataclass(frozen=True)
class Services:
    settings: Settings
    cluster: Cluster
    store: Store
    join_command: str  # holds the join secret, so it is for admins only
    keys: KeyRing


@asynccontextmanager
async def open_services(access: Access, cluster: Cluster, store: Store) -> AsyncIterator[Services]:
    """For a cluster that is serving, so that its port is known."""
    join_command = access.join_command(cluster.grpc_port)
    async with KeyRing(access, store, cluster.grpc_port).running() as keys:
        yield Services(cluster.settings, cluster, store, join_command, keys)
