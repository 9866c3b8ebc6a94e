"""Each chat API through its official library, behind one interface.

`translate` turns a Chat Completions body into the dialect's, or None if it cannot say that.
`ask` folds the reply into the fields that scripted cases expect, and `tutti`. The libraries
validate every event against their own types.
"""

from functools import cache

import anthropic
import ollama
import openai

from tests.scripted.check import json_or_text
from tests.support.processes import PATIENCE
from tests.support.response_streams import final_response

KEY = "a-key-for-the-tests"
_STRICT = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}


@cache
def openai_client(url):
    return openai.OpenAI(base_url=f"{url}/v1", timeout=PATIENCE, **_STRICT)


@cache
def anthropic_client(url):
    return anthropic.Anthropic(base_url=url, timeout=PATIENCE, **_STRICT)


@cache
def ollama_client(url):
    return ollama.Client(url, headers={"Authorization": f"Bearer {KEY}"}, timeout=PATIENCE)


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
            body["tools"] = [{"type": "function", **tool["function"]} for tool in body["tools"]]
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


DIALECTS = (Chat(), Messages(), Ollama(), Responses())
