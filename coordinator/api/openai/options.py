"""What Chat Completions and Completions requests share."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from coordinator.api.errors import invalid
from coordinator.api.limits import MAX_CHOICES
from coordinator.api.sampling import Positive, SamplingOptions, Stops
from coordinator.api.tools import ANY_OBJECT, set_response_schema
from coordinator.api.validation import UnsupportedOptions
from coordinator.api.wire import RawObject
from tutti_proto.generation_pb2 import Request

# Options of vLLM and llama-server that would change the reply, so ignoring them would mislead.
OTHER_SERVERS_OPTIONS: UnsupportedOptions = {
    **dict.fromkeys(("grammar", "json_schema", "structured_outputs", "chat_template"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("bad_words", "stop_token_ids", "allowed_token_ids", "prompt_logprobs"), ()),
    **dict.fromkeys(("regex", "ebnf", "lora", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("echo", "ignore_eos", "use_beam_search"), (False,)),
    "include_stop_str_in_output": (False,),
    **dict.fromkeys(("top_a", "dynatemp_range", "no_repeat_ngram_size", "n_probs"), (0,)),
    **dict.fromkeys(("min_tokens", "mirostat", "dry_multiplier", "xtc_probability"), (0,)),
    **dict.fromkeys(("best_of", "typical_p", "tfs_z", "length_penalty"), (1,)),
    **dict.fromkeys(("n_predict", "top_n_sigma"), (-1,)),
}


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
    max_tokens: Positive | None = None
    stop: Stops | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    response_format: ResponseFormat | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


def set_response_format(request: Request, wanted: ResponseFormat | None) -> None:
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
