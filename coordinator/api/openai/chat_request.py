"""A Chat Completions body, and the request that it means."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from coordinator.api.conversation import normalise
from coordinator.api.errors import invalid
from coordinator.api.openai.chat_messages import (
    ChatMessage,
    ChatTool,
    Function,
    chat_messages,
    chat_tools,
)
from coordinator.api.openai.options import (
    OTHER_SERVERS_OPTIONS,
    CompletionOptions,
    TokenLimit,
    shared_request,
)
from coordinator.api.reasoning import Effort, ThinkingOptions, set_reasoning
from coordinator.api.sampling import (
    Count,
    TopLogprobs,
    ask_for_logprobs,
    first_set,
)
from coordinator.api.tools import (
    ToolMode,
    offer_tools,
    require_offered,
)
from coordinator.api.validation import UnsupportedOptions
from coordinator.api.wire import RawObject
from tutti_proto.cluster_pb2 import ModelInfo
from tutti_proto.generation_pb2 import Request

TokenBudget = Annotated[int, Meta(ge=-1)]  # as in llama-server, where -1 asks for the default


class AllowedTools(Struct):
    tools: list[ChatTool]
    mode: Literal["auto", "required"] = "auto"


class NamedChoice(Struct):
    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class ReasoningOptions(Struct):
    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Count | None = None


class ChatRequest(CompletionOptions, kw_only=True):
    messages: list[ChatMessage]
    max_completion_tokens: TokenLimit | None = None
    tools: list[ChatTool] | None = None
    tool_choice: ToolMode | NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions | None = None
    thinking: bool | ThinkingOptions | None = None
    enable_thinking: bool | None = None
    think: bool | Effort | None = None
    reasoning_budget_tokens: TokenBudget | None = None
    thinking_budget_tokens: TokenBudget | None = None
    add_generation_prompt: bool | None = None
    chat_template_kwargs: RawObject | None = None

    unsupported_options: ClassVar[UnsupportedOptions] = {
        **OTHER_SERVERS_OPTIONS,
        **dict.fromkeys(("audio", "functions", "web_search_options", "moderation"), ()),
        "documents": (),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
    }


def chat_request(body: ChatRequest, model: ModelInfo) -> Request:
    for field in ("max_completion_tokens", "max_tokens"):
        if getattr(body, field) == 0:
            raise invalid(field, "expected integer >= 1, or -1 for no limit.")
    request = shared_request(body, body.max_completion_tokens, _budget(body))
    request.chat.CopyFrom(normalise(chat_messages(body.messages)))
    last = body.messages[-1]
    is_continued = last.role == "assistant" and not last.tool_calls
    request.chat.no_generation_prompt = body.add_generation_prompt is False and not is_continued
    ask_for_logprobs(
        request, body.logprobs or bool(body.n_probs), body.top_logprobs or body.n_probs
    )
    _set_tools(request, body)
    set_reasoning(request.chat, model, _effort(body), _switch(body), body.chat_template_kwargs)
    return request


def _effort(body: ChatRequest) -> str | None:
    nested = body.reasoning.effort if body.reasoning else None
    return body.reasoning_effort or nested or (body.think if isinstance(body.think, str) else None)


def _switch(body: ChatRequest) -> bool | None:
    return first_set(
        body.reasoning.enabled if body.reasoning else None,
        body.thinking.on if isinstance(body.thinking, ThinkingOptions) else body.thinking,
        body.enable_thinking,
        body.think if isinstance(body.think, bool) else None,
    )


def _budget(body: ChatRequest) -> int | None:
    spellings = (
        body.reasoning.max_tokens if body.reasoning else None,
        body.thinking.budget_tokens if isinstance(body.thinking, ThinkingOptions) else None,
        body.reasoning_budget_tokens,
        body.thinking_budget_tokens,
    )
    return next((budget for budget in spellings if budget not in (None, -1)), None)


def _set_tools(request: Request, body: ChatRequest) -> None:
    tools, choice, parallel = chat_tools(body.tools), body.tool_choice, body.parallel_tool_calls
    if not isinstance(choice, NamedChoice):
        offer_tools(request, tools, choice or "auto", parallel=parallel)
    elif choice.type == "function" and choice.function:
        offer_tools(request, tools, forced=choice.function.name, parallel=parallel)
    elif choice.type == "allowed_tools" and choice.allowed_tools:
        listed = chat_tools(choice.allowed_tools.tools, "tool_choice.allowed_tools.tools")
        allowed = {tool.name for tool in listed}
        offered = dict.fromkeys(tool.name for tool in tools)
        for name in allowed:
            require_offered(name, offered)
        tools = [tool for tool in tools if tool.name in allowed]
        offer_tools(request, tools, choice.allowed_tools.mode, parallel=parallel)
    else:
        raise invalid(f"tool_choice.{choice.type}", "this field is required.")
