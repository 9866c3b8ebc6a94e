import pytest

from tests.support.clients import openai_client
from tests.support.models import ANSWER, chat_body

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the library, of the whole route

PATH = "/v1/completions"
CUE = "h-final-only<|end|><|start|>assistant<|channel|>final<|message|>"


def test_a_prompt_as_text_or_tokens_is_continued_as_it_stands(scripted, engine_name):
    runner = scripted(engine_name)
    tokens = runner.http.post("/tokenize", json={"model": "harmony", "content": CUE}).json()[
        "tokens"
    ]
    completions = openai_client(runner.url).completions
    for prompt in (CUE, tokens):
        reply = completions.create(model="harmony", prompt=prompt, temperature=0, logprobs=2)
        choice = reply.choices[0]
        assert (choice.text, choice.finish_reason) == ("Good morning to you.", "stop")
        assert "".join(choice.logprobs.tokens) == choice.text
        places = zip(choice.logprobs.text_offset, choice.logprobs.tokens, strict=True)
        assert all(choice.text.startswith(token, offset) for offset, token in places)


def test_each_prompt_gets_n_choices_in_order(scripted):
    prompts = [CUE, "<|channel|>final<|message|>"]
    options = {"model": "harmony", "prompt": prompts, "n": 2, "temperature": 0}
    completions = openai_client(scripted().url).completions
    expected = ["Good morning to you."] * 2 + [ANSWER] * 2
    assert [choice.text for choice in completions.create(**options).choices] == expected
    # The library's type for a chunk forbids the null finish_reason that OpenAI itself sends.
    lenient = openai_client(scripted().url).copy(
        _extra_kwargs={"_strict_response_validation": False}
    )
    texts = [""] * 4
    for chunk in lenient.completions.create(**options, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected


def test_a_token_outside_the_vocabulary_is_refused(scripted, engine_name):
    response = scripted(engine_name).http.post(PATH, json={"model": "harmony", "prompt": [10**6]})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt")


def test_tokenizing_a_conversation_counts_its_prompt(scripted):
    http, body = scripted().http, chat_body("think")
    prompt = http.post("/apply-template", json=body).json()["prompt"]
    tokens = http.post("/tokenize", json=body).json()
    assert tokens == http.post("/tokenize", json={"model": "think", "content": prompt}).json()
    usage = http.post("/v1/chat/completions", json=body).json()["usage"]
    assert tokens["count"] == len(tokens["tokens"]) == usage["prompt_tokens"]
    assert http.post("/tokenize", json={"model": "think", "content": ""}).json()["tokens"] == []


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "prompt: this field is required"),
        ({"prompt": []}, "prompt: expected 1 to 64 items"),
        ({"prompt": ["a"] * 33, "n": 2}, "prompt: expected 1 to 32 items"),
        ({"prompt": ["a" * 3_000_000] * 2, "n": 32}, "n: the choices of this request"),
        ({"prompt": ["a", 1]}, "prompt[1]: "),
        ({"prompt": [-1]}, "prompt[0]: "),
        ({"prompt": "a", "suffix": "b"}, "suffix: this option is not supported"),
        ({"prompt": "a", "echo": True}, "echo: "),
    ],
)
def test_refusals(refusal, fields, words):
    assert words in refusal(PATH, **fields)
