import json
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.engines.tokenizer import Span
from runner.errors import InvalidRequest, PromptTooLong
from runner.models.profile import Profile
from runner.prompts import Renderer
from runner.prompts.limits import (
    MAX_PROMPT_LENGTH,
    MAX_RENDER_TOKENS,
    SHORT_TEXT,
    PromptLimits,
    TokenBound,
)
from tests.support.models import SMOLLM
from tests.support.prompts import assistant, call, chat, result, tokenizer_of, tool, user
from tutti_proto import generation_pb2 as pb

PROSE = "The tide turns twice a day. " * 40_000
TURNS = "{% for m in messages %}{{ m.content }}{% endfor %}"
HARMONY = Profile(renderer="harmony")
PLAIN = Profile(template=TURNS)
INDENTED = Profile(template="{{ tools | tojson(indent=4) }}" + TURNS)
FLAT = Profile(
    template="{% for t in tools or [] %}{{ t.function.description }}{% endfor %}" + TURNS
)


def render(profile, request, context=2048):
    return Renderer(profile, tokenizer_of(SMOLLM), context).render(request)


def nested(schema, depth):
    for _ in range(depth):
        schema = {"type": "object", "properties": {"a": schema}}
    return schema


@pytest.fixture
def no_tokenizing(monkeypatch):
    monkeypatch.setattr(tokenizer_of(SMOLLM), "encode", None)


@pytest.fixture(scope="module", params=[SMOLLM, "gemma"])
def bounded(request):
    tokenizer = tokenizer_of(request.param)
    return tokenizer, TokenBound(tokenizer.pieces)


@given(data=st.data())
def test_the_bound_is_never_above_the_true_count(bounded, data):
    tokenizer, bound = bounded
    pieces = st.integers(0, len(tokenizer.pieces) - 1).map(tokenizer.pieces.__getitem__)
    runs = st.tuples(pieces | st.sampled_from([b" ", b"\n", b"-"]), st.integers(1, 200))
    text = b"".join(piece * n for piece, n in data.draw(st.lists(runs, max_size=8)))
    text = text.decode(errors="ignore")
    assert bound.count(text, 10**9) <= len(tokenizer.encode([Span(text)]))


@pytest.mark.parametrize("profile", [HARMONY, PLAIN])
@pytest.mark.parametrize(
    "request_",
    [
        chat(user(PROSE)),
        chat(user("Q", name=PROSE)),
        chat(user("Q"), assistant(PROSE)),
        chat(assistant("", call()), result(PROSE)),
        chat(assistant("", call(), reasoning=PROSE), result("1")),
        chat(assistant("", call(arguments=json.dumps({"a": [1] * 500_000}))), result("1")),
        chat(*[result("", name="a" * 9000)] * 300),
        chat(user("Q"), tools=[tool(description=PROSE)]),
        chat(user("Q"), tools=[tool(parameters={"description": PROSE})]),
        chat(user("Q"), options={"documents": PROSE}),
        chat(user("Q"), response_schema=json.dumps({"description": PROSE})),
    ],
)
def test_an_oversized_part_is_refused_untokenized(profile, request_, no_tokenizing):
    with pytest.raises(PromptTooLong, match=r"prompt is too long: \d+ tokens > 2048 maximum"):
        render(profile, request_)


def test_the_estimate_for_prose_is_near_the_true_count():
    with pytest.raises(PromptTooLong) as refusal:
        render(PLAIN, chat(user(PROSE)))
    assert 200_000 < int(re.search(r"\d+", str(refusal.value))[0]) <= 280_001


def test_a_short_prompts_refusal_has_the_exact_count():
    with pytest.raises(PromptTooLong, match="2100 tokens > 2048"):
        render(PLAIN, chat(user("1" * 2100)))


def test_long_text_that_fits_is_rendered():
    rules = ("-" * 64 + "\n") * (SHORT_TEXT // 60)
    tokens = tokenizer_of(SMOLLM).encode([Span(rules)])
    assert render(PLAIN, chat(user(rules)), context=len(tokens)).tokens == tokens


def test_what_the_prompt_leaves_out_is_not_counted():
    answers = assistant("A", reasoning=PROSE), assistant(f"<think>{PROSE}</think>B")
    request = chat(user("Q"), *answers, user("R"), tool_choice=pb.TOOL_CHOICE_NONE)
    request.tools.append(tool(description=PROSE, parameters={"description": PROSE}))
    assert render(replace(PLAIN, reasoning_format="think"), request).text == "QABR"


def test_a_render_is_held_to_its_own_limit_and_not_to_the_context():
    assert len(render(PLAIN, chat(user("1" * 3000), task=pb.TASK_RENDER)).tokens) == 3000
    with pytest.raises(PromptTooLong, match=f"> {MAX_RENDER_TOKENS} maximum"):
        render(PLAIN, chat(user(PROSE * 6), task=pb.TASK_RENDER))


def doubling(levels):
    def ref(level):
        return {"$ref": f"#/$defs/{level}"}

    defs = {level: {"properties": dict.fromkeys("ab", ref(level + 1))} for level in range(levels)}
    return ref(0) | {"$defs": defs}


def respelled(times):
    """Each leading zero gives the same target another name."""
    fields = {f"f{i}": {"$ref": f"#/allOf/{'0' * i}0"} for i in range(times)}
    return {"properties": fields, "allOf": [{"title": "-" * 50_000}]}


@pytest.mark.parametrize("task", [pb.TASK_GENERATE, pb.TASK_RENDER])
@pytest.mark.parametrize(
    ("profile", "schemas"),
    [
        (HARMONY, [nested({"description": "\n" * 120_000}, 25)]),
        (HARMONY, [nested({"examples": [0] * 30_000}, 50)]),
        (HARMONY, [respelled(100)]),
        (FLAT, [respelled(100)]),
    ],
)
def test_a_small_schema_cannot_expand_without_limit(profile, schemas, task, no_tokenizing):
    request = chat(user("Q"), tools=[tool(parameters=schema) for schema in schemas], task=task)
    with pytest.raises(InvalidRequest, match=r"prompt is too long.*Flatten"):
        render(profile, request, context=2**18)


@pytest.mark.parametrize("profile", [HARMONY, FLAT])
def test_all_tools_share_one_limit_on_references(profile, no_tokenizing):
    with pytest.raises(InvalidRequest, match=r"prompt is too long.*Flatten"):
        render(profile, chat(user("Q"), tools=[tool(parameters=doubling(12))] * 100))


def test_a_templates_indentation_is_limited(no_tokenizing):
    request = chat(user("Q"), tools=[tool(parameters=nested({"enum": [0] * 30_000}, 50))])
    with pytest.raises(InvalidRequest, match="too much text"):
        render(INDENTED, request)


def test_a_repeated_type_is_written_once():
    schema = {"type": "string"}
    for _ in range(60):
        schema = {"type": ["array", "array"], "items": schema}
    request = chat(user("Q"), tools=[tool(parameters=nested(schema, 1))])
    assert "a?: string" + "[]" * 60 in render(HARMONY, request).text


def test_a_long_text_of_few_tokens_is_refused():
    limits = PromptLimits(TokenBound([b" " * 128]), MAX_RENDER_TOKENS, 0)
    limits.check([" " * MAX_PROMPT_LENGTH])
    with pytest.raises(InvalidRequest, match="8388609 characters > 8388608 maximum"):
        limits.check([" " * MAX_PROMPT_LENGTH, " "])
