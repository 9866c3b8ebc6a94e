"""Completions: a raw prompt, and its output unparsed."""

from collections import Counter
from collections.abc import Sequence
from typing import ClassVar

from msgspec import UNSET, Struct, UnsetType
from starlette.responses import Response

from coordinator.api.context import RequestContext
from coordinator.api.endpoint import APIRouter
from coordinator.api.errors import invalid
from coordinator.api.inputs import Inputs, prompt_texts, raw_prompts
from coordinator.api.limits import MAX_CHOICES
from coordinator.api.openai.choices import (
    ChoiceFinish,
    ChoicesWriter,
    Envelope,
    finish_fields,
)
from coordinator.api.openai.echo import Echo
from coordinator.api.openai.options import (
    OTHER_SERVERS_OPTIONS,
    CompletionOptions,
    for_each_prompt,
    prepare,
    shared_request,
)
from coordinator.api.sampling import TopLogprobs
from coordinator.api.validation import UnsupportedOptions
from coordinator.api.wire import SSE
from coordinator.api.writer import Logprob, fold, token_logprobs
from coordinator.events import Event, Output
from tutti_proto.generation_pb2 import RawPrompt, Request

router = APIRouter(messages="prompt")


class CompletionRequest(CompletionOptions, kw_only=True):
    prompt: Inputs
    suffix: str | None = None
    echo: bool | None = None
    logprobs: TopLogprobs | None = None

    unsupported_options: ClassVar[UnsupportedOptions] = OTHER_SERVERS_OPTIONS


class TextLogprobs(Struct):
    """The first token of an echoed prompt has null. `content` is llama-server's, for `n_probs`."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]
    content: list[Logprob] | UnsetType = UNSET


class TextChoice(ChoiceFinish, kw_only=True):
    text: str
    logprobs: TextLogprobs | None


class Completion(Envelope, tag="text_completion"):
    choices: list[TextChoice]


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl-"
    chunk_object = "text_completion"

    def __init__(self, body: CompletionRequest, model: str, prompts: int) -> None:
        super().__init__(model, prompts, body.choices, body.include_usage)
        self._with_logprobs = body.logprobs is not None or body.n_probs
        self._with_content = bool(body.n_probs)
        self._echo = body.echo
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
        entries = token_logprobs(output.logprobs, with_ids=self._with_content)
        columns = TextLogprobs([], [], [], [], entries if self._with_content else UNSET)
        for entry in entries:
            unscored = self._echo and choice not in self._offsets
            columns.tokens.append(entry.token)
            columns.token_logprobs.append(None if unscored else entry.logprob)
            top: dict[str, float] = {}
            for other in (*entry.top_logprobs, entry):
                top.setdefault(other.token, other.logprob)  # parts of characters share a name
            columns.top_logprobs.append(None if unscored else top)
            columns.text_offset.append(self._offsets[choice])
            self._offsets[choice] += sum(byte & 0xC0 != 0x80 for byte in entry.bytes)
        return columns


@router.add("POST", "/v1/completions", Completion, SSE)
async def create_completion(ctx: RequestContext, body: CompletionRequest) -> Response:
    """Continue one or more prompts, with no chat template."""
    model, n = ctx.model(body.model), body.choices
    await prepare(ctx, model, body)
    prompts = await ctx.offload(raw_prompts, body.prompt, "prompt", MAX_CHOICES // n)
    requests = await ctx.offload(_requests, body, prompts)
    writer = CompletionWriter(body, model.name, len(prompts))
    if not body.echo:
        return ctx.generate(model, requests, writer, body.stream)
    texts = await prompt_texts(ctx, model, prompts)
    choices = enumerate(ctx.submit_all(model, requests))
    return ctx.respond([Echo(events, texts[i // n]) for i, events in choices], writer, body.stream)


def _requests(body: CompletionRequest, prompts: list[RawPrompt]) -> list[Request]:
    shared = shared_request(body)
    if body.logprobs is not None:
        shared.top_logprobs = body.logprobs
    shared.prompt_logprobs = bool(body.echo) and shared.HasField("top_logprobs")
    if body.suffix:
        if body.echo:
            raise invalid("suffix", "give either this or echo.")
        if any(prompt.tokens for prompt in prompts):
            raise invalid("suffix", "needs a prompt that is text, not tokens.")
        shared.raw.infill.suffix = body.suffix
    return for_each_prompt(shared, prompts, body.choices)
