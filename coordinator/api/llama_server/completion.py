"""`/completion` and `/infill`."""

from typing import Annotated, ClassVar, cast

from msgspec import Meta, Struct
from starlette.responses import Response

from coordinator.api.context import RequestContext
from coordinator.api.endpoint import APIRouter
from coordinator.api.inputs import prompt_texts
from coordinator.api.limits import MAX_CHOICES
from coordinator.api.llama_server.line_limits import LineLimits
from coordinator.api.llama_server.models import (
    RANDOM_SEED,
    defaults_of,
    generation_settings,
    served_model,
)
from coordinator.api.llama_server.prompts import Prompts, read_prompts
from coordinator.api.llama_server.reply import Choice, CompletionResult, ResultWriter
from coordinator.api.openai.options import (
    OTHER_SERVERS_OPTIONS,
    CompletionOptions,
    TokenLimit,
    for_each_prompt,
    prepare,
    shared_request,
)
from coordinator.api.sampling import BiasPairs, Count, TopLogprobs, is_token_id
from coordinator.api.validation import UnsupportedOptions
from coordinator.api.wire import SSE
from coordinator.cluster.generation import GenerationStream
from tutti_proto.cluster_pb2 import ModelInfo
from tutti_proto.generation_pb2 import Infill, InfillFile, RawPrompt, Request

router = APIRouter(messages="prompt")

FieldPath = Annotated[str, Meta(max_length=256)]
# A list if there are several prompts or choices.
Results = CompletionResult | list[CompletionResult]


class NativeOptions(CompletionOptions, kw_only=True):
    # llama-server clamps these instead of refusing them.
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float | bool] | BiasPairs | None = None

    max_completion_tokens: TokenLimit | None = None
    logprobs: TopLogprobs | None = None
    n_indent: Count | None = None
    t_max_predict_ms: float | None = None
    return_tokens: bool | None = None
    response_fields: Annotated[list[FieldPath], Meta(max_length=64)] | None = None

    unsupported_options: ClassVar[UnsupportedOptions] = {
        **{name: neutral for name, neutral in OTHER_SERVERS_OPTIONS.items() if name != "n_indent"},
        "echo": (False,),
    }


class NativeCompletionRequest(NativeOptions, kw_only=True):
    prompt: Prompts


class ExtraFile(Struct):
    text: str
    filename: str | None = None


class InfillRequest(NativeOptions, kw_only=True):
    """`prompt` is what follows the prefix: editors put the cursor's line there."""

    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[ExtraFile], Meta(max_length=1024)] | None = None
    prompt: str | None = None


@router.add("POST", "/completion", Results, SSE, aliases=("/completions",))
async def complete(ctx: RequestContext, body: NativeCompletionRequest) -> Response:
    """Continue one or more prompts, and answer in llama-server's shape."""
    model = served_model(ctx, body.model)
    prompts = await ctx.offload(read_prompts, body.prompt, "prompt", MAX_CHOICES // body.choices)
    return await _generate(ctx, model, body, prompts)


@router.add("POST", "/infill", Results, SSE, suffix="input_suffix")
async def infill(ctx: RequestContext, body: InfillRequest) -> Response:
    """Write what belongs between a prefix and a suffix."""
    model = served_model(ctx, body.model, lambda each: each.infills)
    files = [InfillFile(name=f.filename or "", text=f.text) for f in body.input_extra or ()]
    gap = Infill(suffix=body.input_suffix, files=files)
    prompt = RawPrompt(text=body.input_prefix + (body.prompt or ""), infill=gap)
    return await _generate(ctx, model, body, [prompt])


async def _generate(
    ctx: RequestContext, model: ModelInfo, body: NativeOptions, prompts: list[RawPrompt]
) -> Response:
    await ctx.offload(_respell, body)
    await prepare(ctx, model, body)
    requests = await ctx.offload(_requests, body, prompts)
    texts, defaults = await prompt_texts(ctx, model, prompts), defaults_of(ctx, model)
    settings = [generation_settings(request, defaults) for request in requests]
    streams = cast(list[GenerationStream], ctx.submit_all(model, requests))
    choices = [
        Choice(each, texts[i // body.choices], settings[i]) for i, each in enumerate(streams)
    ]
    with_tokens = bool(body.return_tokens or body.stream)
    writer = ResultWriter(model, choices, with_tokens, body.response_fields or ())
    if not (body.n_indent or body.t_max_predict_ms):
        return ctx.respond(streams, writer, body.stream)
    limits = (body.n_indent or 0, (body.t_max_predict_ms or 0) / 1000)
    return ctx.respond([LineLimits(each, *limits) for each in streams], writer, body.stream)


def _respell(body: NativeOptions) -> None:
    """What means something else here than on OpenAI's routes."""
    body.n_probs = body.n_probs or body.logprobs
    if body.seed == RANDOM_SEED:
        body.seed = None
    if isinstance(biases := body.logit_bias, dict):
        body.logit_bias = [(int(k) if is_token_id(k) else k, bias) for k, bias in biases.items()]


def _requests(body: NativeOptions, prompts: list[RawPrompt]) -> list[Request]:
    return for_each_prompt(shared_request(body, body.max_completion_tokens), prompts, body.choices)
