"""The nodes and their workers, and the way of each request to one of them and back."""

from coordinator.cluster.cluster import Cluster
from coordinator.cluster.reply import Reply

__all__ = ["Cluster", "Reply"]
