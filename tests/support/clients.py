"""Each chat API through its official library, and checks of what the libraries receive."""

import json
from functools import cache
from itertools import groupby

import anthropic
import ollama
import openai
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.scripted.check import json_or_text
from tests.support.fake_worker import ACCEPT, finish
from tests.support.processes import TIMEOUT
from tutti_proto.generation_pb2 import Role

_EVENT = TypeAdapter(ResponseStreamEvent)
_TEXT = ["content_part.added", "{0}.delta", "{0}.done", "content_part.done"]
# What comes between an item's `added` and `done`, and where its text ends up.
_STEPS = {
    "reasoning": [step.format("reasoning_text") for step in _TEXT],
    "message": [step.format("output_text") for step in _TEXT],
    "function_call": ["function_call_arguments.delta", "function_call_arguments.done"],
    "custom_tool_call": ["custom_tool_call_input.delta", "custom_tool_call_input.done"],
    "web_search_call": [f"web_search_call.{s}" for s in ("in_progress", "searching", "completed")],
    "tool_search_call": [],
}


def final_response(events):
    """`events` are plain dictionaries. Returns the response that the last one holds."""
    for event in events:
        _EVENT.validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    first, *middle, last = events
    response = last["response"]
    assert (first["type"], first["response"]["output"]) == ("response.created", [])
    assert first["response"]["id"] == response["id"]
    assert last["type"] == f"response.{response['status']}"
    middle = [e for e in middle if e["type"] not in ("response.queued", "response.in_progress")]
    runs = [(index, list(run)) for index, run in groupby(middle, lambda e: e["output_index"])]
    assert [index for index, _ in runs] == list(range(len(response["output"])))
    for (_, run), item in zip(runs, response["output"], strict=True):
        _check_item(run, item)
    return response


def _check_item(events, item):
    added, *inner, done = events
    assert (added["type"], added["item"]["id"]) == ("response.output_item.added", item["id"])
    assert (done["type"], done["item"]) == ("response.output_item.done", item)
    assert {event["item_id"] for event in inner} <= {item["id"]}
    kinds = [e["type"].removeprefix("response.") for e in inner if "annotation" not in e]
    assert [kind for kind, _ in groupby(kinds)] == _STEPS[item["type"]]
    assert not _text_of(added["item"])
    assert "".join(event.get("delta", "") for event in inner) == _text_of(item)


def _text_of(item):
    text = item.get("input", "") + "".join(part["text"] for part in item.get("content", ()))
    return item["arguments"] if item["type"] == "function_call" else text


KEY = "a-key-for-the-tests"
_STRICT = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}


@cache
def openai_client(url):
    return openai.OpenAI(base_url=f"{url}/v1", timeout=TIMEOUT, **_STRICT)


@cache
def anthropic_client(url):
    return anthropic.Anthropic(base_url=url, timeout=TIMEOUT, **_STRICT)


@cache
def ollama_client(url):
    return ollama.Client(url, headers={"Authorization": f"Bearer {KEY}"}, timeout=TIMEOUT)


def folded(reasoning, content, calls, finish, usage, tutti):
    return {
        "reasoning": reasoning or "",
        "content": content or "",
        "content_json": json_or_text(content or ""),
        "tool_calls": [{"name": name, "arguments": _unwrapped(given)} for name, given in calls],
        "finish": finish,
        "stop_reason": tutti and tutti["stop_reason"],
        "usage": usage,
        "tutti": tutti,
    }


def _unwrapped(arguments):
    return (
        json_or_text(arguments) if isinstance(arguments, str) else arguments.get("_raw", arguments)
    )


class Chat:
    name = "chat"
    path = "/v1/chat/completions"
    error = openai.APIError
    keep_alive = ": keep-alive"

    def translate(self, body):
        return body

    def ask(self, url, body, stream):
        completions = openai_client(url).chat.completions
        options = {"model": body["model"], "messages": body["messages"], "extra_body": body}
        if stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            usage = {"include_usage": True}
            for chunk in completions.create(**options, stream=True, stream_options=usage):
                self._check(chunk)
                state.handle_chunk(chunk)
                if chunk.choices and chunk.choices[0].finish_reason:
                    tutti, stop_reason = chunk.tutti, chunk.choices[0].stop_reason
            reply = state.current_completion_snapshot
        else:
            reply = completions.create(**options)
            tutti, stop_reason = reply.tutti, reply.choices[0].stop_reason
        assert stop_reason == tutti["stop_reason"]
        choice, extra = reply.choices[0], reply.choices[0].message.model_extra
        return folded(
            extra.get("reasoning_content") or extra.get("reasoning"),
            choice.message.content,
            [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()],
            choice.finish_reason,
            (reply.usage.prompt_tokens, reply.usage.completion_tokens),
            tutti,
        )

    def events(self, url, body):
        """The library's own stream of events."""
        options = {"model": body["model"], "messages": body["messages"], "extra_body": body}
        return openai_client(url).chat.completions.create(**options, stream=True)

    def _check(self, chunk):
        assert len(chunk.choices) == (0 if chunk.usage else 1)

    def message_of(self, error):
        assert error.keys() == {"error"}
        assert error["error"].keys() == {"message", "type", "param", "code"}
        return error["error"]["message"]


class Messages:
    name = "messages"
    path = "/v1/messages"
    error = anthropic.APIStatusError
    keep_alive = "event: ping"

    def translate(self, body):
        body = {"max_tokens": 200} | body
        if stop := body.pop("stop", None):
            body["stop_sequences"] = [stop] if isinstance(stop, str) else stop
        if wanted := body.pop("response_format", None):
            schema = wanted["json_schema"]["schema"]
            body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        if effort := body.pop("reasoning_effort", None):
            off = {"thinking": {"type": "disabled"}}
            body |= off if effort == "none" else {"output_config": {"effort": effort}}
        if body.pop("chat_template_kwargs", {}).get("enable_thinking"):
            body["thinking"] = {"type": "adaptive"}
        if budget := body.pop("thinking_token_budget", None):
            body["thinking"] = {"type": "enabled", "budget_tokens": budget}
        if "tools" in body:
            functions = [dict(tool["function"]) for tool in body["tools"]]
            body["tools"] = [{"input_schema": f.pop("parameters"), **f} for f in functions]
        if choice := body.get("tool_choice"):
            body["tool_choice"] = {"type": "tool", "name": choice["function"]["name"]}
        return body

    def ask(self, url, body, stream):
        messages = anthropic_client(url).messages
        options = {key: body[key] for key in ("model", "messages", "max_tokens")}
        if stream:
            with messages.stream(**options, extra_body=body) as events:
                [tutti] = [event.tutti for event in events if event.type == "message_delta"]
                reply = events.get_final_message()
        else:
            reply = messages.create(**options, extra_body=body)
            tutti = reply.tutti
        reasons = {"end_turn": "stop", "stop_sequence": "stop", "tool_use": "tool_calls"}
        usage = reply.usage
        return folded(
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            "".join(block.text for block in reply.content if block.type == "text"),
            [(block.name, block.input) for block in reply.content if block.type == "tool_use"],
            (reasons | {"max_tokens": "length"})[reply.stop_reason],
            (usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens),
            tutti,
        )

    def events(self, url, body):
        options = {key: body[key] for key in ("model", "messages", "max_tokens")}
        return anthropic_client(url).messages.create(**options, stream=True, extra_body=body)

    def message_of(self, error):
        return anthropic.types.ErrorResponse.model_validate(error).error.message


class Ollama:
    name = "ollama"
    path = "/api/chat"
    error = ollama.ResponseError
    keep_alive = '"done":false,"message":{"role":"assistant","content":""}'

    def translate(self, body):
        if "tool_choice" in body:
            return None
        body = dict(body)
        if wanted := body.pop("response_format", None):
            body["format"] = wanted["json_schema"]["schema"]
        if effort := body.pop("reasoning_effort", None):
            body["think"] = effort != "none" and effort
        if body.pop("chat_template_kwargs", {}).get("enable_thinking"):
            body["think"] = True
        if "max_tokens" in body:
            body["num_predict"] = body.pop("max_tokens")
        own = ("model", "messages", "tools", "format", "think", "stream")
        options = {key: body.pop(key) for key in list(body) if key not in own}
        return body | {"options": options}

    def ask(self, url, body, stream):
        """The library drops fields that it does not know, so `tutti` is None."""
        reply = ollama_client(url).chat(**body, stream=stream)
        lines = list(reply) if stream else [reply]
        assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
        calls = [c.function for line in lines for c in line.message.tool_calls or ()]
        last = lines[-1]
        return folded(
            "".join(line.message.thinking or "" for line in lines),
            "".join(line.message.content for line in lines),
            [(call.name, call.arguments) for call in calls],
            "tool_calls" if calls and last.done_reason == "stop" else last.done_reason,
            (last.prompt_eval_count, last.eval_count),
            None,
        )

    def message_of(self, error):
        assert error.keys() == {"error"}
        assert isinstance(error["error"], str)
        return error["error"]


class Responses(Chat):
    name = "responses"
    path = "/v1/responses"
    keep_alive = "event: response.in_progress"

    def translate(self, body):
        names = {"messages": "input", "max_tokens": "max_output_tokens"}
        body = {names.get(key, key): value for key, value in body.items()}
        if wanted := body.pop("response_format", None):
            body["text"] = {"format": {"type": wanted["type"], **wanted.get("json_schema", {})}}
        if effort := body.pop("reasoning_effort", None):
            body["reasoning"] = {"effort": effort}
        if "tools" in body:
            plain = {"type": "function", "strict": False}  # which is Chat Completions' default
            body["tools"] = [plain | tool["function"] for tool in body["tools"]]
        if isinstance(choice := body.get("tool_choice"), dict):
            body["tool_choice"] = {"type": "function", **choice["function"]}
        return body

    def ask(self, url, body, stream):
        reply = openai_client(url).responses.create(stream=stream, extra_body=body)
        reply = final_response([event.to_dict() for event in reply]) if stream else reply.to_dict()
        parts = [part for item in reply["output"] for part in item.get("content", ())]
        calls = [(i["name"], i["arguments"]) for i in reply["output"] if "arguments" in i]
        return folded(
            "".join(part["text"] for part in parts if part["type"] == "reasoning_text"),
            "".join(part["text"] for part in parts if part["type"] == "output_text"),
            calls,
            "length" if reply["status"] == "incomplete" else "tool_calls" if calls else "stop",
            (reply["usage"]["input_tokens"], reply["usage"]["output_tokens"]),
            reply["tutti"],
        )

    def events(self, url, body):
        return openai_client(url).responses.create(stream=True, extra_body=body)


DIALECTS = (Chat(), Messages(), Ollama(), Responses())


PATH = "/v1/responses"


class ResponsesClient:
    def __init__(self, server, worker):
        self.server, self.worker = server, worker
        self.responses = openai_client(server.url).responses

    def will(self, *rounds):
        """The worker answers each later request with the next list of updates, then the last."""
        first = len(self.worker.requests)
        scripts = [[ACCEPT, *steps, *_ending(steps)] for steps in rounds]
        self.worker.script = _ScriptPerRequest(
            lambda: len(self.worker.requests) - first - 1, scripts
        )

    def create(self, input="Hello", stream=False, **body):
        """The response as a dictionary, with it and all of its events held to OpenAI's types."""
        body |= {"model": self.worker.model, "input": input}
        reply = self.responses.create(stream=stream, extra_body=body)
        return final_response([event.to_dict() for event in reply]) if stream else reply.to_dict()

    def post(self, input="Hello", headers=None, **body):
        body |= {"model": self.worker.model, "input": input}
        return self.server.http.post(PATH, json=body, headers=headers)

    @property
    def request(self):
        return self.worker.requests[-1]

    def messages(self):
        """What the worker last got: for each message its role, then the fields that are set."""
        return [
            (
                Role.Name(message.role).removeprefix("ROLE_").lower(),
                *filter(None, (message.name, message.reasoning, message.content)),
                *(f"{call.name}({call.arguments})" for call in message.calls),
            )
            for message in self.request.chat.messages
        ]


class _ScriptPerRequest:
    def __init__(self, turn, scripts):
        self._turn, self._scripts = turn, scripts

    def __iter__(self):
        return iter(self._scripts[min(self._turn(), len(self._scripts) - 1)])


def _ending(steps):
    updates = [step for step in steps if not callable(step)]
    if updates and updates[-1].WhichOneof("end"):
        return []
    return [finish("TOOL_CALLS" if any(update.calls for update in updates) else "STOP")]


def function(name, **fields):
    return {"type": "function", "name": name, **fields}


def user(text):
    return {"role": "user", "content": text}


def kinds(response):
    return [item["type"] for item in response["output"]]


def events_in(response):
    lines = response.text.split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: ")]


def sse_events(response):
    """The JSON of each event in a stream, or of a whole reply."""
    assert response.status_code == 200, response.text
    if "event-stream" not in response.headers["content-type"]:
        return [response.json()]
    lines = response.text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
