import ctypes
import json

import llama_cpp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from runner.errors import InvalidRequest
from runner.models.metadata import ModelMetadata
from runner.models.resolve import profile_of
from runner.models.template.named import NAMED_TEMPLATES
from runner.prompts import Renderer
from tests.support.models import ENGINES, SMOLLM
from tests.support.prompts import (
    assistant,
    call,
    chat,
    model_path,
    renderer_for,
    renderer_of,
    result,
    system,
    tokenizer_of,
    tool,
    user,
)

MODELS = ("harmony", "think", "gemma", SMOLLM)
# Joins, wraps and cuts what it is given, as real templates do.
CARELESS = (
    "{% for m in messages %}{{ m.content }}{% endfor %}<|im_end|>"
    "<{{ word }}> </{{ word }}> <|{{ word }}|> {{ word | replace('x', '') }} {{ word | lower }}"
    "{{ [word] }} {{ word | tojson(ensure_ascii=True) }}"
)
PROSE = st.lists(
    st.sampled_from(
        [" ", "\n", "  ", "\t", "the", "'s", "12", "<", ">", "|", "é", "漢", "🙂", "\r\n"]
    )
    | st.sampled_from(["\ua000\ua001", r"\ua000\ua001", "im_end", "{{ x }}", "\\", '"', "\0"])
    | st.text(st.characters(min_codepoint=0x20, max_codepoint=0x24F), max_size=4),
    max_size=10,
).map("".join)


def hostile(name):
    markers = sorted(tokenizer_of(name).markers)
    halves = [part for m in markers for part in (m[:3], m[3:], m.strip("<|/>"), m.upper())]
    parts = st.sampled_from(markers) | st.sampled_from(halves) | PROSE
    return st.lists(parts, min_size=1, max_size=4).map("".join)


def everywhere(text):
    schema = {"properties": {text: {"enum": [text], "description": text, "default": text}}}
    return chat(
        system(text),
        user(text, name=text),
        assistant(f"Said {text}", call(text, text, json.dumps({text: [text]})), reasoning=text),
        result(text, text, text),
        result(text, "orphan", text),
        system(text),
        assistant(f"Going on {text}"),
        tools=[tool(text, text, schema)],
        options={"model_identity": text},
        response_schema=json.dumps({"const": text}),
    )


def markers_in(prompt, name):
    markers = set(tokenizer_of(name).markers.values())
    return [token for token in prompt.tokens if token in markers]


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=40)
@given(data=st.data())
def test_request_text_never_becomes_a_marker(name, data):
    text = data.draw(hostile(name).filter(str.strip))
    plain = renderer_of(name).render(everywhere("plain"))
    for engine in ENGINES:
        prompt = renderer_of(name, engine).render(everywhere(text))
        assert markers_in(prompt, name) == markers_in(plain, name)
        assert prompt.text.endswith(f"Going on {text}") and prompt.text.count(text) >= 5


@settings(max_examples=60)
@given(data=st.data())
def test_a_template_cannot_assemble_a_marker_from_request_text(data):
    first, second, word = (data.draw(hostile("think")) for _ in range(3))
    request = chat(user(first), user(second), options={"word": word})
    for engine in ENGINES:
        prompt = renderer_for(CARELESS, engine=engine).render(request)
        assert markers_in(prompt, "think") == [tokenizer_of("think").markers["<|im_end|>"]]
        assert prompt.text.startswith(f"{first}{second}<|im_end|><{word}> ")
        assert prompt.text.endswith(" " + json.dumps(word))


@pytest.fixture(scope="module")
def hugging_face():
    # AutoTokenizer 5 would put GPT-2's way of splitting digits in the place of the model's own.
    return PreTrainedTokenizerFast.from_pretrained(model_path(SMOLLM, "mlx"))


@given(st.lists(st.tuples(st.sampled_from([system, user, assistant]), PROSE), max_size=4), PROSE)
def test_a_request_without_markers_has_hugging_faces_tokens(hugging_face, history, question):
    said = [*history, (user, question)]
    messages = [{"role": role.__name__, "content": text} for role, text in said]
    expected = hugging_face.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    for engine in ENGINES:
        request = chat(*(role(text) for role, text in said))
        assert renderer_of(SMOLLM, engine).render(request).tokens == expected


def test_a_continued_message_has_hugging_faces_tokens(hugging_face, engine_name):
    messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1, 2,"}]
    expected = hugging_face.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    request = chat(user("Count."), assistant("1, 2,"))
    assert renderer_of(SMOLLM, engine_name).render(request).tokens == expected


@pytest.mark.parametrize("name", [*MODELS, "think-opened"])
@pytest.mark.parametrize("effort", ["none", "high"])
def test_checkpoints_lie_where_later_prompts_branch_off(name, effort):
    def render(*messages):
        request = chat(system("Mind this."), *messages, tools=[tool()], effort=effort)
        return renderer_of(name).render(request)

    prompt = render(user("hi"))
    head, turn = prompt.checkpoints
    assert render(user("Other")).tokens[:head] == prompt.tokens[:head]
    later = render(user("hi"), assistant("Hello.", reasoning="Hm."), user("More"))
    assert later.tokens[:turn] == prompt.tokens[:turn]

    def after(count):
        return b"".join(tokenizer_of(name).pieces[token] for token in prompt.tokens[count:])

    assert after(head).startswith(b"user") and b"hi" not in after(turn).replace(b"think", b"")


@pytest.mark.parametrize("name", ["harmony", "think"])
def test_half_a_surrogate_pair_in_json_is_replaced(name, engine_name):
    request = chat(user("Hi"), tools=[tool(parameters={"properties": {"a\ud83cb": {}}})])
    assert "a\ufffdb" in renderer_of(name, engine_name).render(request).text


@pytest.mark.parametrize("name", ["harmony", "think"])
def test_a_schema_that_nests_too_deeply_is_refused(name):
    deep = tool()
    deep.parameters = '{"items":' * 900 + "{}" + "}" * 900
    with pytest.raises(InvalidRequest, match="nests too deeply"):
        renderer_of(name).render(chat(user("Hi"), tools=[deep]))


@pytest.mark.parametrize("name", MODELS)
def test_a_result_whose_call_is_gone_is_shown(name):
    request = chat(
        system("Be brief."), result("06:10", "gone", ""), assistant("Six."), user("And?")
    )
    assert "06:10" in renderer_of(name).render(request).text


@pytest.mark.parametrize("name", NAMED_TEMPLATES)
def test_a_template_that_is_only_a_name_renders_as_llama_cpp_does(name):
    messages = [system("Be brief."), user("Q"), assistant("R"), user("S")]
    native = (llama_cpp.llama_chat_message * 4)(
        *zip(
            (b"system", b"user", b"assistant", b"user"),
            (b"Be brief.", b"Q", b"R", b"S"),
            strict=True,
        )
    )
    buffer = ctypes.create_string_buffer(1000)
    length = llama_cpp.llama_chat_apply_template(name.encode(), native, 4, True, buffer, 1000)
    profile = profile_of(ModelMetadata(template=f" {name.upper()}\n"))
    prompt = Renderer(profile, tokenizer_of("think")).render(chat(*messages))
    assert prompt.text == buffer.raw[:length].decode()
