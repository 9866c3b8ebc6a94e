"""What HTTP routes work with."""

from dataclasses import dataclass

from coordinator.cluster import Cluster
from coordinator.settings import Settings
from coordinator.store import Store


@dataclass(frozen=True)
class Services:
    settings: Settings
    cluster: Cluster
    store: Store
    join_command: str  # holds the join secret, so it is for admins only
