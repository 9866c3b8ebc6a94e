"""What a handler gets with each HTTP request: its caller, and access to the cluster."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ParamSpec, TypeVar
from urllib.parse import unquote

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from coordinator.api.attachments import AttachmentLoader
from coordinator.api.errors import invalid, renamed
from coordinator.api.files import FileReader
from coordinator.api.limits import MAX_MODEL_NAME
from coordinator.api.streaming import GenerationResponse, disconnected
from coordinator.api.writer import Writer
from coordinator.errors import ApiError
from coordinator.events import EventStream
from coordinator.security.caller import Caller, caller_of, trace_id_of
from coordinator.services import Services
from tutti_proto.cluster_pb2 import ModelInfo
from tutti_proto.generation_pb2 import (
    TASK_EMBED,
    TASK_RENDER,
    TASK_RERANK,
    Embed,
    Embeddings,
    Rendered,
    Request,
    Update,
)

P = ParamSpec("P")
T = TypeVar("T")

_INLINE_BYTES = 128 * 1024


@dataclass(slots=True)
class RequestContext:
    services: Services
    http: HttpRequest
    field_names: Mapping[str, str]
    size: int = 0  # the bytes of the body, and of what has been read for it since
    warnings: list[str] = field(default_factory=list)
    _files: FileReader | None = None

    @property
    def caller(self) -> Caller:
        return caller_of(self.http.scope)

    @property
    def _pinned_node(self) -> str:
        """The only node that may serve the request, if the client names one."""
        return unquote(self.http.headers.get("x-tutti-node", ""))

    async def offload(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run work that grows with the request: for a large one in a thread, so streams go on.

        A thread yields the GIL only between calls into C. The limits keep each of those short.
        """
        if self.size <= _INLINE_BYTES:
            return function(*args, **kwargs)
        return await asyncio.to_thread(function, *args, **kwargs)

    async def translate(
        self, model: ModelInfo, function: Callable[P, Request], *args: P.args, **kwargs: P.kwargs
    ) -> Request:
        """Build a chat's request, and load its attachments."""
        request = await self.offload(function, *args, **kwargs)
        if not any(message.images for message in request.chat.messages):
            return request
        self._files = self._files or FileReader(self.services.settings)
        loader = AttachmentLoader(self.services.cluster, model, self._files, self.caller.id)
        await loader.load(request.chat)
        self.size += loader.size
        self.warnings[:] = dict.fromkeys([*self.warnings, *loader.warnings])
        return request

    def models(self) -> list[ModelInfo]:
        """Those that the caller may use."""
        return [m for m in self.services.cluster.models() if self.caller.may_use(m.name)]

    def model(self, name: str | None) -> ModelInfo:
        """The name may be left out where only one model can be meant."""
        if name and len(name) > MAX_MODEL_NAME:  # an alias could match it, and Ollama repeats it
            raise invalid("model", f"expected at most {MAX_MODEL_NAME} characters.")
        model = self.services.cluster.resolve(name or self._only_model(), self.caller.may_use)
        self.caller.check_model(model.name)
        return model

    def _only_model(self) -> str:
        known, loaded = [model.name for model in self.models()], self.services.cluster.loaded()
        for names in (known, [name for name in known if name in loaded]):
            if len(names) == 1:
                return names[0]
        raise invalid("model", f"this field is required. Known: {', '.join(known) or 'none yet'}.")

    def known_model(self, name: str | None) -> ModelInfo:
        """Like `model`, which however accepts any name until the first node joins."""
        model = self.model(name)
        registry = self.services.cluster.registry
        if not registry.known(model.name):
            raise registry.unknown(name or model.name, model.name, self.caller.may_use)
        return model

    def submit(self, model: ModelInfo, request: Request) -> EventStream:
        return self.services.cluster.submit(
            self._with_ids(model, request), self.caller, self._pinned_node
        )

    def generate(
        self, model: ModelInfo, requests: Sequence[Request], writer: Writer, stream: bool | None
    ) -> Response:
        return self.respond(self.submit_all(model, requests), writer, stream)

    def submit_all(self, model: ModelInfo, requests: Sequence[Request]) -> list[EventStream]:
        """Start one reply for each request, or none."""
        choices: list[EventStream] = []
        try:
            for request in requests:
                choices.append(self.submit(model, request))
        except Exception:
            for events in choices:
                events.cancel()
            raise
        return choices

    def respond(
        self, choices: Sequence[EventStream], writer: Writer, stream: bool | None
    ) -> Response:
        return GenerationResponse(choices, writer, bool(stream), self.field_names, self.warnings)

    async def render(self, model: ModelInfo, request: Request) -> Rendered:
        request.task = TASK_RENDER
        return (await self._unary(model, request)).rendered

    async def embed(
        self, model: ModelInfo, inputs: Embed, keep_alive: float | None = None
    ) -> Embeddings:
        request = Request(task=TASK_EMBED, embed=inputs, keep_alive=keep_alive)
        result = (await self._unary(model, request)).embeddings
        self.size += sum(map(len, result.vectors))
        return result

    async def rerank(self, model: ModelInfo, documents: Embed) -> Embeddings:
        return (await self._unary(model, Request(task=TASK_RERANK, embed=documents))).embeddings

    async def _unary(self, model: ModelInfo, request: Request) -> Update:
        pending = self.services.cluster.ask(
            self._with_ids(model, request), self.caller, self._pinned_node
        )
        answer = asyncio.ensure_future(pending)
        disconnect = asyncio.ensure_future(disconnected(self.http.receive))
        try:
            await asyncio.wait([answer, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                raise ApiError(499, "The client closed the connection.")
            return answer.result()
        except ApiError as error:
            raise renamed(error, self.field_names) from None
        finally:
            answer.cancel()
            disconnect.cancel()

    def _with_ids(self, model: ModelInfo, request: Request) -> Request:
        request.model = model.name
        request.trace_id = trace_id_of(self.http.scope)
        return request
