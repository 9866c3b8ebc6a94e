"""What Chat Completions, Completions and llama-server's own completions share."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from coordinator.api.context import RequestContext
from coordinator.api.errors import invalid
from coordinator.api.limits import MAX_CHOICES, UINT32_MAX
from coordinator.api.openai.samplers import Samplers, keep_samplers, sampler_warnings
from coordinator.api.sampling import (
    BiasPairs,
    Count,
    SamplingOptions,
    Stops,
    TopLogprobs,
    check_copies,
    fan_out,
    new_request,
)
from coordinator.api.tools import ANY_OBJECT, set_response_schema
from coordinator.api.validation import AtMost, UnsupportedOptions
from coordinator.api.wire import RawObject
from tutti_proto.cluster_pb2 import ModelInfo
from tutti_proto.generation_pb2 import RawPrompt, Request

# Options of vLLM and llama-server that would change the reply, so ignoring them would mislead.
OTHER_SERVERS_OPTIONS: UnsupportedOptions = {
    **dict.fromkeys(("structured_outputs", "chat_template", "image_data"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("bad_words", "stop_token_ids", "allowed_token_ids", "prompt_logprobs"), ()),
    **dict.fromkeys(("regex", "ebnf", "lora", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("grammar_lazy", "post_sampling_probs"), (False,)),
    **dict.fromkeys(("top_a", "dynatemp_range", "no_repeat_ngram_size", "n_indent"), (0,)),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability"), (0,)),
    **dict.fromkeys(("best_of", "tfs_z", "length_penalty"), (1,)),
    **dict.fromkeys(("top_n_sigma", "adaptive_target"), AtMost(0)),
    "min_keep": AtMost(1),
}
_MAX_BIASED_TEXTS = 256  # a worker tokenizes each
_MAX_BIASED_LENGTH = 256

Choices = Annotated[int, Meta(ge=1, le=MAX_CHOICES)]
TokenLimit = Annotated[int, Meta(ge=-1)]  # as in llama-server, where -1 sets none


class JsonSchema(Struct):
    schema: RawObject
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema: RawObject | None = None  # where llama-server takes it
    strict: bool | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None


class CompletionOptions(SamplingOptions, kw_only=True):
    model: str | None = None
    max_tokens: TokenLimit | None = None
    n_predict: Annotated[int, Meta(ge=-2)] | None = None  # -2 was "until the context is full"
    min_tokens: Count | None = None
    ignore_eos: bool | None = None
    stop: Stops | None = None
    n: Choices | None = None
    n_cmpl: Choices | None = None
    n_probs: TopLogprobs | None = None
    samplers: Samplers | None = None
    response_format: ResponseFormat | None = None
    json_schema: Literal[""] | RawObject | None = None
    grammar: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @property
    def choices(self) -> int:
        return self.n_cmpl or self.n or 1

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


async def prepare(ctx: RequestContext, model: ModelInfo, body: CompletionOptions) -> None:
    """The steps that come before `shared_request`, since they need a worker or the context."""
    ctx.warnings += sampler_warnings(body.samplers)
    if isinstance(body.json_schema, dict):
        ctx.field_names = {**ctx.field_names, "response_format": "json_schema"}
    if isinstance(body.logit_bias, list):
        body.logit_bias = await _biases_by_id(ctx, model, body.logit_bias)


async def _biases_by_id(ctx: RequestContext, model: ModelInfo, pairs: BiasPairs) -> BiasPairs:
    """A text's bias goes to each of its tokens."""
    texts = await ctx.offload(lambda: [(key, bias) for key, bias in pairs if isinstance(key, str)])
    if len(texts) > _MAX_BIASED_TEXTS or any(len(text) > _MAX_BIASED_LENGTH for text, _ in texts):
        most = f"{_MAX_BIASED_TEXTS} texts of {_MAX_BIASED_LENGTH} characters"
        raise invalid("logit_bias", f"expected at most {most}. Give token ids.")
    by_id: BiasPairs = await ctx.offload(lambda: [p for p in pairs if isinstance(p[0], int)])
    for text, bias in texts:
        rendered = await ctx.render(model, Request(raw=RawPrompt(text=text, bare=True, plain=True)))
        by_id += [(token, bias) for token in rendered.tokens]
    return by_id


def shared_request(
    body: CompletionOptions,
    max_completion_tokens: int | None = None,
    thinking_budget: int | None = None,
) -> Request:
    """A request with all but its input and tools."""
    limits = (body.n_predict, max_completion_tokens, body.max_tokens)
    limit = next((each for each in limits if each is not None and each >= 0), None)
    if limit is not None and (body.min_tokens or 0) > limit:
        raise invalid("min_tokens", f"expected at most the token limit, which is {limit}.")
    request = new_request(body, limit, body.stop, thinking_budget)
    request.min_tokens = min(body.min_tokens or 0, UINT32_MAX)
    request.ignore_eos = bool(body.ignore_eos)
    if body.n_probs:
        request.top_logprobs = body.n_probs
    keep_samplers(request.sampling, body.samplers)
    _set_response_format(request, body.response_format)
    if isinstance(body.json_schema, dict):
        if request.response_schema:
            raise invalid("json_schema", "give either this or response_format.")
        set_response_schema(request, body.json_schema or ANY_OBJECT)
    if body.grammar and request.response_schema:
        raise invalid("grammar", "give either this or a JSON schema.")
    request.grammar = body.grammar or ""
    return request


def for_each_prompt(shared: Request, prompts: list[RawPrompt], n: int) -> list[Request]:
    """`n` requests for each prompt, in the order of their choices."""
    check_copies(shared, len(prompts) * n, sum(prompt.ByteSize() for prompt in prompts) * n)
    requests = []
    for prompt in prompts:
        request = Request(raw=prompt)
        request.MergeFrom(shared)
        requests += fan_out(request, n)
    return requests


def _set_response_format(request: Request, wanted: ResponseFormat | None) -> None:
    if wanted is None or wanted.type == "text":
        return
    if given := wanted.json_schema:
        set_response_schema(request, given.schema, given.strict, given.description)
    elif wanted.schema is not None:
        set_response_schema(request, wanted.schema, wanted.strict)
    elif wanted.type == "json_schema":
        raise invalid("response_format.json_schema", "this field is required.")
    else:
        set_response_schema(request, ANY_OBJECT)
