"""A former name."""

from runner.cli.bench.client import BenchClient as Endpoint

__all__ = ["Endpoint"]
