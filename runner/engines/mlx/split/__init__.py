"""A model split over machines by tensor parallelism, on `mlx.distributed`'s ring.

Each rank has an `MlxEngine` on its part of the weights. The head, rank 0, is the worker: it sends
the shards every call that changes a cache, and it alone samples.
"""
