"""Which of a model's vocabularies agree. Converters differ on the last added tokens."""

import math

from tutti_proto.cluster_pb2 import WorkerHello


class Vocabularies:
    """Kept by hash, since older workers send nothing else, and so that it outlasts a worker."""

    def __init__(self) -> None:
        self._prefixes: dict[str, dict[str, int]] = {}  # each prefix's size by its hash

    def add(self, hello: WorkerHello) -> None:
        # Padding repeats a hash. The smallest size is the one without it.
        hashes = sorted(hello.vocabulary_prefix_hashes.items(), reverse=True)
        prefixes = self._prefixes.setdefault(hello.model.vocabulary_hash, {})
        prefixes |= {prefix: size for size, prefix in hashes}

    def shared_ids(self, one: str, other: str) -> float:
        """The ids below this mean the same in both. 0 unless one is a prefix of the other."""
        if one == other:
            return math.inf
        return self._prefixes.get(one, {}).get(other) or self._prefixes.get(other, {}).get(one, 0)
