"""The official libraries, used as their manuals show, through reasoning, a call and its result.

The scripted model reasons and calls `get_tide`. The tool's result is the cue for its answer.
"""

import asyncio

import agents
import openai
import pydantic

from tests.support.clients import KEY, anthropic_client, ollama_client, openai_client

QUESTION = {"role": "user", "content": "h-tool-call"}
THOUGHT, RESULT, ANSWER = "Tide tables will tell.", "h-analysis-final", "That makes 42."


class Tide(pydantic.BaseModel):
    port: str


def get_tide(port: str) -> str:
    """Look up the tide.

    Args:
        port: Where.
    """
    assert port == "Brest"
    return RESULT


def prompt_tokens(runner, tool, **assistant):
    """The length of the second turn's prompt, with a call whose id the server cannot know."""
    call = {"id": "x", "function": {"name": "get_tide", "arguments": '{"port":"Brest"}'}}
    messages = [
        QUESTION,
        {"role": "assistant", "tool_calls": [call], **assistant},
        {"role": "tool", "tool_call_id": "x", "content": RESULT},
    ]
    body = {"model": "harmony", "messages": messages, "tools": [tool]}
    return runner.http.post("/tokenize", json=body).json()["count"]


def assert_reasoning_was_kept(runner, tool, count):
    assert count == prompt_tokens(runner, tool, reasoning=THOUGHT) > prompt_tokens(runner, tool)


def test_openai_stream_helper(scripted):
    completions = openai_client(scripted().url).chat.completions
    tool = openai.pydantic_function_tool(Tide, name="get_tide")
    options = {"model": "harmony", "tools": [tool], "stream_options": {"include_usage": True}}
    with completions.stream(messages=[QUESTION], **options) as stream:
        kinds = {event.type for event in stream}
        asked = stream.get_final_completion().choices[0]
    assert "tool_calls.function.arguments.done" in kinds
    assert (asked.finish_reason, asked.message.reasoning_content) == ("tool_calls", THOUGHT)
    [call] = asked.message.tool_calls
    result = get_tide(call.function.parsed_arguments.port)
    messages = [
        QUESTION,
        asked.message,
        {"role": "tool", "tool_call_id": call.id, "content": result},
    ]
    with completions.stream(messages=messages, **options) as stream:
        text = "".join(event.delta for event in stream if event.type == "content.delta")
        reply = stream.get_final_completion()
    assert text == reply.choices[0].message.content == ANSWER
    assert_reasoning_was_kept(scripted(), tool, reply.usage.prompt_tokens)
    assert reply.usage.prompt_tokens_details.cached_tokens > 0
    assert (
        0 < reply.usage.completion_tokens_details.reasoning_tokens < reply.usage.completion_tokens
    )


def test_openai_parse(scripted):
    class Person(pydantic.BaseModel):
        age: int

    reply = openai_client(scripted().url).chat.completions.parse(
        model="think",
        messages=[{"role": "user", "content": "t-schema-keeps-reasoning"}],
        response_format=Person,
        temperature=0,
    )
    message = reply.choices[0].message
    assert (message.parsed, message.reasoning_content) == (Person(age=41), "Free prose, not JSON.")


def test_agents_sdk_whose_dropped_reasoning_is_restored(scripted, stream):
    tool = agents.function_tool(get_tide)

    async def run():
        options = {"base_url": f"{scripted().url}/v1", "_strict_response_validation": True}
        async with openai.AsyncOpenAI(api_key=KEY, **options) as client:
            agent = agents.Agent(
                "Pilot",
                model=agents.OpenAIChatCompletionsModel("harmony", client),
                model_settings=agents.ModelSettings(include_usage=True),
                tools=[tool],
            )
            if not stream:
                return await agents.Runner.run(agent, QUESTION["content"])
            result = agents.Runner.run_streamed(agent, QUESTION["content"])
            async for _ in result.stream_events():
                pass
            return result

    result = asyncio.run(run())
    assert result.final_output == ANSWER
    function = {"name": tool.name, "description": tool.description}
    sent = {"function": function | {"parameters": tool.params_json_schema}}
    assert_reasoning_was_kept(scripted(), sent, result.raw_responses[1].usage.input_tokens)


def test_anthropic(scripted, stream):
    client = anthropic_client(scripted().url)
    schema = Tide.model_json_schema()
    options = {"model": "harmony", "tools": [{"name": "get_tide", "input_schema": schema}]}

    def ask(messages):
        if not stream:
            return client.messages.create(messages=messages, max_tokens=32_000, **options)
        with client.messages.stream(messages=messages, max_tokens=32_000, **options) as events:
            return events.get_final_message()

    asked = ask([QUESTION])
    thought, call = asked.content
    assert (asked.stop_reason, thought.thinking, call.name) == ("tool_use", THOUGHT, "get_tide")
    assert thought.signature
    result = {"type": "tool_result", "tool_use_id": call.id, "content": get_tide(**call.input)}
    messages = [
        QUESTION,
        {"role": "assistant", "content": asked.content},
        {"role": "user", "content": [result]},
    ]
    reply = ask(messages)
    assert (reply.stop_reason, reply.content[-1].text) == ("end_turn", ANSWER)
    count = client.messages.count_tokens(messages=messages, **options).input_tokens
    assert count == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    tool = {"function": {"name": "get_tide", "parameters": schema}}
    assert_reasoning_was_kept(scripted(), tool, count)


def test_ollama(scripted):
    client = ollama_client(scripted().url)
    options = {"model": "harmony:latest", "tools": [get_tide], "options": {"num_predict": -1}}
    asked = client.chat(messages=[QUESTION], think=True, **options).message
    [call] = asked.tool_calls
    assert (asked.thinking, call.function.name) == (THOUGHT, "get_tide")
    result = {
        "role": "tool",
        "tool_name": "get_tide",
        "content": get_tide(**call.function.arguments),
    }
    lines = list(client.chat(messages=[QUESTION, asked, result], stream=True, **options))
    assert "".join(line.message.content for line in lines) == ANSWER
    port = {"port": {"type": "string", "description": "Where."}}
    schema = {"type": "object", "required": ["port"], "properties": port}
    function = {"name": "get_tide", "description": "Look up the tide.", "parameters": schema}
    assert_reasoning_was_kept(scripted(), {"function": function}, lines[-1].prompt_eval_count)
