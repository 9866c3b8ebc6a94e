"""One HTTP request's dealings with the cluster."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import unquote

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from coordinator.api.delivery import Delivery, Source, Writer, disconnected
from coordinator.api.errors import invalid, renamed
from coordinator.errors import ApiError
from coordinator.security.caller import Caller, caller_of, trace_id_of
from coordinator.services import Services
from tutti_proto.cluster_pb2 import ModelInfo
from tutti_proto.generation_pb2 import (
    TASK_EMBED,
    TASK_RENDER,
    Embed,
    Embeddings,
    Rendered,
    Request,
    Update,
)


@dataclass(slots=True)
class Exchange:
    services: Services
    http: HttpRequest
    field_names: Mapping[str, str]

    @property
    def caller(self) -> Caller:
        return caller_of(self.http.scope)

    @property
    def _pin(self) -> str:
        """The only node that may serve the request, if the client names one."""
        return unquote(self.http.headers.get("x-tutti-node", ""))

    def model(self, name: str | None) -> ModelInfo:
        """The name may be left out where only one model can be meant."""
        cluster = self.services.cluster
        if name:
            return cluster.resolve(name)
        known = [model.name for model in cluster.models()]
        for names in (known, list(cluster.loaded())):
            if len(names) == 1:
                return cluster.resolve(names[0])
        raise invalid("model", f"this field is required. Known: {', '.join(known) or 'none yet'}.")

    def present_model(self, name: str | None) -> ModelInfo:
        """For describing a model. `model` takes any name on trust until the first node joins."""
        model = self.model(name)
        registry = self.services.cluster.registry
        if not registry.known(model.name):
            raise registry.unknown(name or model.name, model.name)
        return model

    def submit(self, model: ModelInfo, request: Request) -> Source:
        return self.services.cluster.submit(self._addressed(model, request), self.caller, self._pin)

    def generate(
        self, model: ModelInfo, requests: Sequence[Request], writer: Writer, stream: bool | None
    ) -> Response:
        """Start one reply for each request, and answer with them all."""
        sources: list[Source] = []
        try:
            for request in requests:
                sources.append(self.submit(model, request))
        except Exception:
            for source in sources:
                source.cancel()
            raise
        return self.deliver(sources, writer, stream)

    def deliver(self, sources: Sequence[Source], writer: Writer, stream: bool | None) -> Response:
        return Delivery(sources, writer, bool(stream), self.field_names)

    async def render(self, model: ModelInfo, request: Request) -> Rendered:
        request.task = TASK_RENDER
        return (await self._ask(model, request)).rendered

    async def embed(self, model: ModelInfo, inputs: Embed) -> Embeddings:
        return (await self._ask(model, Request(task=TASK_EMBED, embed=inputs))).embeddings

    async def _ask(self, model: ModelInfo, request: Request) -> Update:
        asking = self.services.cluster.ask(self._addressed(model, request), self.caller, self._pin)
        answer = asyncio.ensure_future(asking)
        leaving = asyncio.ensure_future(disconnected(self.http.receive))
        try:
            await asyncio.wait([answer, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                raise ApiError(499, "The client closed the connection.")
            return answer.result()
        except ApiError as error:
            raise renamed(error, self.field_names) from None
        finally:
            answer.cancel()
            leaving.cancel()

    def _addressed(self, model: ModelInfo, request: Request) -> Request:
        request.model = model.name
        request.trace_id = trace_id_of(self.http.scope)
        return request
