"""Completions: a raw prompt, and its output unparsed."""

from collections import Counter
from collections.abc import Sequence
from typing import ClassVar

from msgspec import Struct
from starlette.responses import Response

from coordinator.api.context import RequestContext
from coordinator.api.endpoint import APIRouter
from coordinator.api.inputs import Inputs, raw_prompts
from coordinator.api.limits import MAX_CHOICES
from coordinator.api.openai.choices import (
    ChoiceFinish,
    ChoicesWriter,
    Envelope,
    finish_fields,
)
from coordinator.api.openai.options import (
    OTHER_SERVERS_OPTIONS,
    CompletionOptions,
    set_response_format,
)
from coordinator.api.sampling import TopLogprobs, check_copies, fan_out, new_request
from coordinator.api.validation import UnsupportedOptions
from coordinator.api.wire import SSE
from coordinator.api.writer import fold, token_logprobs
from coordinator.events import Event, Output
from tutti_proto.generation_pb2 import Request

router = APIRouter(messages="prompt")


class CompletionRequest(CompletionOptions, kw_only=True):
    prompt: Inputs
    logprobs: TopLogprobs | None = None

    unsupported_options: ClassVar[UnsupportedOptions] = {**OTHER_SERVERS_OPTIONS, "suffix": ()}


class TextLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class TextChoice(ChoiceFinish, kw_only=True):
    text: str
    logprobs: TextLogprobs | None


class Completion(Envelope, tag="text_completion"):
    choices: list[TextChoice]


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl-"
    chunk_object = "text_completion"

    def __init__(self, body: CompletionRequest, model: str, prompts: int) -> None:
        super().__init__(model, prompts, body.n or 1, body.include_usage)
        self._with_logprobs = body.logprobs is not None
        self._offsets: Counter[int] = Counter()

    def _blank(self, first: bool) -> dict[str, object]:
        return {"text": "", "logprobs": None}

    def _output(self, output: Output, choice: int) -> bytes:
        logprobs = self._logprobs(output, choice)
        return self._chunk(choice, {"text": output.content, "logprobs": logprobs})

    def whole(self, replies: Sequence[Sequence[Event]]) -> Completion:
        choices = [
            TextChoice(
                text=output.content, logprobs=self._logprobs(output, i), **finish_fields(end, i)
            )
            for i, (output, end) in enumerate(map(fold, replies))
        ]
        return Completion(choices=choices, **self._summary(replies))

    def _logprobs(self, output: Output, choice: int) -> TextLogprobs | None:
        if not self._with_logprobs:
            return None
        columns = TextLogprobs([], [], [], [])
        for entry in token_logprobs(output.logprobs):
            columns.tokens.append(entry.token)
            columns.token_logprobs.append(entry.logprob)
            top: dict[str, float] = {}
            for other in (*entry.top_logprobs, entry):
                top.setdefault(other.token, other.logprob)  # parts of characters share a name
            columns.top_logprobs.append(top)
            columns.text_offset.append(self._offsets[choice])
            self._offsets[choice] += sum(byte & 0xC0 != 0x80 for byte in entry.bytes)
        return columns


@router.add("POST", "/v1/completions", Completion, SSE)
async def create_completion(ctx: RequestContext, body: CompletionRequest) -> Response:
    """Continue one or more prompts, with no chat template."""
    model = ctx.model(body.model)
    requests = await ctx.offload(_requests, body)
    writer = CompletionWriter(body, model.name, len(requests) // (body.n or 1))
    return ctx.generate(model, requests, writer, body.stream)


def _requests(body: CompletionRequest) -> list[Request]:
    n = body.n or 1
    prompts = raw_prompts(body.prompt, "prompt", MAX_CHOICES // n)
    shared = new_request(body, body.max_tokens, body.stop)
    set_response_format(shared, body.response_format)
    if body.logprobs is not None:
        shared.top_logprobs = body.logprobs
    check_copies(shared, len(prompts) * n, sum(prompt.ByteSize() for prompt in prompts) * n)
    requests = []
    for prompt in prompts:
        request = Request(raw=prompt)
        request.MergeFrom(shared)
        requests += fan_out(request, n)
    return requests
