"""`openai` and `openai-agents`, used as their manuals show, on a scripted model."""

import asyncio

import agents
import openai
import pydantic
import pytest

from tests.support.clients import KEY, final_response, openai_client

QUESTION, THOUGHT = "h-tool-call", "Tide tables will tell."
RESULT, ANSWER = "h-analysis-final", "That makes 42."


class Tide(pydantic.BaseModel):
    port: str


class Person(pydantic.BaseModel):
    age: int


@pytest.mark.parametrize("carry", ["previous_response_id", "items", "references", "call alone"])
def test_the_stream_helper_through_a_tool_loop(scripted, engine_name, carry):
    responses = openai_client(scripted(engine_name).url).responses
    options = {"model": "harmony", "tools": [openai.pydantic_function_tool(Tide, name="get_tide")]}
    with responses.stream(input=QUESTION, **options) as stream:
        thought = "".join(e.delta for e in stream if e.type == "response.reasoning_text.delta")
        asked = stream.get_final_response()
    reasoning, call = asked.output
    assert thought == reasoning.content[0].text == THOUGHT
    assert call.parsed_arguments == Tide(port="Brest")

    question = {"role": "user", "content": QUESTION}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    references = [{"type": "item_reference", "id": item.id} for item in asked.output]
    second = {
        "previous_response_id": {"input": [result], "previous_response_id": asked.id},
        "items": {"input": [question, *asked.output, result]},
        "references": {"input": [question, *references, result]},
        "call alone": {"input": [question, call, result]},
    }[carry]
    with responses.stream(**second, **options) as stream:
        text = "".join(e.delta for e in stream if e.type == "response.output_text.delta")
        reply = stream.get_final_response()
    assert text == reply.output_text == ANSWER
    assert 0 < reply.usage.output_tokens_details.reasoning_tokens < reply.usage.output_tokens

    # However the history was carried, the model reads its own reasoning again.
    tools = [tool.to_dict() for tool in asked.tools]
    strange = [call.to_dict() | {"call_id": "x"}, result | {"call_id": "x"}]
    with_it, without = (
        responses.input_tokens.count(model="harmony", input=items, tools=tools).input_tokens
        for items in ([question, reasoning, *strange], [question, *strange])
    )
    assert reply.usage.input_tokens == with_it > without


def test_parse(scripted, stream):
    responses = openai_client(scripted().url).responses
    options = {"model": "think", "input": "t-schema-keeps-reasoning", "temperature": 0}
    if stream:
        with responses.stream(text_format=Person, **options) as events:
            reply = events.get_final_response()
    else:
        reply = responses.parse(text_format=Person, **options)
    assert reply.output_parsed == Person(age=41)
    assert reply.output[0].content[0].text == "Free prose, not JSON."


def test_a_regex_binds_a_custom_tool(scripted, engine_name):
    grammar = {"type": "grammar", "syntax": "regex", "definition": r"[0-9]{2}:[0-9]{2}"}
    reply = openai_client(scripted(engine_name).url).responses.create(
        model="harmony",
        input="When?",
        tools=[{"type": "custom", "name": "alarm", "format": grammar}],
        tool_choice={"type": "custom", "name": "alarm"},
        temperature=0,
    )
    hours, minutes = reply.output[-1].input.split(":")
    assert len(hours) == len(minutes) == 2
    assert (hours + minutes).isdecimal()


def test_log_probabilities_spell_the_answer(scripted):
    events = openai_client(scripted().url).responses.create(
        model="harmony", input=RESULT, top_logprobs=2, stream=True
    )
    [part] = final_response([event.to_dict() for event in events])["output"][-1]["content"]
    assert "".join(token["token"] for token in part["logprobs"]) == ANSWER
    assert {len(token["top_logprobs"]) for token in part["logprobs"]} == {2}


@pytest.mark.parametrize("chained", [False, True], ids=["stateless", "chained"])
def test_the_agents_sdk(scripted, stream, chained):
    ports = []

    @agents.function_tool
    def get_tide(port: str) -> str:
        ports.append(port)
        return RESULT

    async def run():
        options = {"base_url": f"{scripted().url}/v1", "_strict_response_validation": True}
        async with openai.AsyncOpenAI(api_key=KEY, **options) as client:
            model = agents.OpenAIResponsesModel("harmony", client)
            agent = agents.Agent("Pilot", instructions="Be exact.", model=model, tools=[get_tide])
            if not stream:
                return await agents.Runner.run(agent, QUESTION, auto_previous_response_id=chained)
            result = agents.Runner.run_streamed(agent, QUESTION, auto_previous_response_id=chained)
            async for _ in result.stream_events():
                pass
            return result

    result = asyncio.run(run())
    assert (result.final_output, ports) == (ANSWER, ["Brest"])
    assert [item.type for item in result.new_items] == [
        *("reasoning_item", "tool_call_item", "tool_call_output_item"),
        *("reasoning_item", "message_output_item"),
    ]
