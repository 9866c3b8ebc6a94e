import pytest

from tests.support.clients import openai_client, sse_events
from tests.support.fake_worker import ACCEPT, finish, say
from tests.support.models import ANSWER, chat_body
from tutti_proto import generation_pb2 as pb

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


def test_a_suffix_asks_for_the_middle(sent):
    raw = sent(PATH, prompt="def f(", suffix="):").raw
    assert raw == pb.RawPrompt(text="def f(", infill=pb.Infill(suffix="):"))
    assert not sent(PATH, prompt="def f(", suffix="").raw.HasField("infill")


def test_echo_scores_each_prompt(scripted, engine_name):
    http = scripted(engine_name).http

    def choices(prompt, max_tokens, **fields):
        body = {"model": "harmony", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        response = http.post(PATH, json=body | {"echo": True, "logprobs": 1} | fields)
        assert response.status_code == 200, response.text
        return response.json()["choices"]

    text = CUE + "Good morning to you."
    tokens = http.post("/tokenize", json={"model": "harmony", "prompt": text}).json()["tokens"]
    [written] = choices(CUE, 100)
    for choice in (*choices(text, 0), *choices([tokens, tokens], 0)):
        scores = choice["logprobs"]
        assert (choice["text"], choice["finish_reason"]) == (text, "length")
        assert (len(scores["tokens"]), "".join(scores["tokens"])) == (len(tokens), text)
        assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
        assert all(map(text.startswith, scores["tokens"], scores["text_offset"]))
        as_written = written["logprobs"]["token_logprobs"][1 : len(tokens)]
        assert scores["token_logprobs"][1:] == pytest.approx(as_written, rel=0.01, abs=0.01)
    # Harnesses ask for one token and drop the last entry, even if the model has only stopped.
    [stopped] = choices(tokens, 1)
    assert (stopped["text"], len(stopped["logprobs"]["tokens"])) == (text, len(tokens) + 1)
    assert stopped["logprobs"]["tokens"][-1] == ""
    [plain] = choices(CUE, 100, logprobs=None)
    assert (plain["text"], plain["logprobs"]) == (text, None)


def test_what_the_tokenizer_adds_has_no_width_in_an_echo(coordinator, worker, stream):
    def scored(*pieces):
        return [pb.TokenLogprob(piece=piece, logprob=-1) for piece in pieces]

    prompt = [scored(b"<s>"), scored(b" Caf", b"\xc3", b"\xa9", b" au")]
    reply = say(content=" lait", logprobs=scored(b" lait"))
    worker.script = [ACCEPT, *(pb.Update(prompt_logprobs=each) for each in prompt), reply, finish()]
    body = {"model": worker.model, "prompt": "Café au", "echo": True, "logprobs": 0}
    response = coordinator.http.post(PATH, json=body | {"stream": stream})
    choices = [each["choices"][0] for each in sse_events(response)]

    def column(name):
        return [value for each in choices if each["logprobs"] for value in each["logprobs"][name]]

    assert "".join(each["text"] for each in choices) == "Café au lait"
    assert column("text_offset") == [0, 0, 3, 4, 4, 7]
    assert column("token_logprobs") == [None, -1, -1, -1, -1, -1]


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
        ({"prompt": [1], "suffix": "b"}, "suffix: needs a prompt that is text"),
        ({"prompt": "a", "suffix": "b", "echo": True}, "suffix: give either this or echo"),
    ],
)
def test_refusals(refusal, fields, words):
    assert words in refusal(PATH, **fields)
