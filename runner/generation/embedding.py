"""One request for embeddings, or for a reranker's scores."""

import numpy as np

from runner.engines.interface import Engine
from runner.generation.failures import failure_of
from tutti_proto import generation_pb2 as pb


class EmbeddingRequest:
    def __init__(self, request_id: int, inputs: list[list[int]], scores: bool = False) -> None:
        self._id = request_id
        self._inputs, self._scores = inputs, scores
        self._vectors: list[bytes] = []
        self.backlog = self._tokens = sum(map(len, inputs))

    def step(self, engine: Engine) -> pb.Update | None:
        """Embed one input, so that a long list holds up no one. The last gives the answer."""
        tokens = self._inputs[len(self._vectors)]
        try:
            self._vectors.append(engine.embed(tokens).astype("<f4").tobytes())
        except Exception as error:
            return pb.Update(id=self._id, failure=failure_of(error))
        self.backlog -= len(tokens)
        if len(self._vectors) < len(self._inputs):
            return None
        embeddings = pb.Embeddings(prompt_tokens=self._tokens)
        if self._scores:
            embeddings.scores.extend(np.frombuffer(b"".join(self._vectors), "<f4").tolist())
        else:
            embeddings.vectors.extend(self._vectors)
        return pb.Update(id=self._id, embeddings=embeddings)
