"""Membership, queueing, routing and failover: all between the HTTP APIs and the workers."""

from coordinator.cluster.cluster import Cluster

__all__ = ["Cluster"]
