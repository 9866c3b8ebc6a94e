"""Other servers' options, which every route that completes takes alike."""

import pytest

from tests.support.clients import sse_events
from tests.support.fake_worker import ACCEPT, finish, say
from tests.support.models import chat_body
from tutti_proto import generation_pb2 as pb

CHAT = "/v1/chat/completions"
INPUT = {"messages": [{"role": "user", "content": "Hello"}], "prompt": "Hello"}


@pytest.fixture(params=[CHAT, "/v1/completions", "/completion"])
def path(request):
    return request.param


def test_they_reach_the_worker(sent, path):
    fields = {"grammar": 'root ::= "a"', "ignore_eos": True, "min_tokens": 3}
    sampling = {"typical_p": 0.5, "repeat_last_n": 0}
    pairs = [[15, 1.5], [16, False], [15, 1], [17, 1e300]]
    request = sent(path, **INPUT, **fields, **sampling, logit_bias=pairs, n_probs=2)
    assert {name: getattr(request, name) for name in fields} == fields
    assert request.sampling == pb.Sampling(logit_bias={15: 2.5, 16: -1e4, 17: 1e4}, **sampling)
    assert request.top_logprobs == 2
    assert sent(path, **INPUT, json_schema={"const": 1}).response_schema == '{"const":1}'
    assert sent(path, **INPUT, json_schema={}).response_schema == '{"type":"object"}'


def test_n_probs_gives_ids(coordinator, worker):
    entry = pb.TokenLogprob(piece=b"Hi", token=7, top=[pb.TokenLogprob(piece=b"Ho", token=8)])
    worker.script = [ACCEPT, say(content="Hi", logprobs=[entry]), finish()]
    for path, fields in ((CHAT, {}), (CHAT, {"logprobs": True}), ("/v1/completions", {})):
        body = {"model": worker.model, "n_probs": 1, **INPUT, **fields}
        [found] = coordinator.http.post(path, json=body).json()["choices"][0]["logprobs"]["content"]
        assert (found["id"], found["top_logprobs"][0]["id"]) == (7, 8)
        assert worker.requests[-1].top_logprobs == 1


def test_token_limits(sent, path):
    def limit(**fields):
        request = sent(path, **INPUT, **fields)
        return request.max_tokens if request.HasField("max_tokens") else None

    assert limit(max_tokens=-1) is limit(n_predict=-1) is limit(n_predict=-2) is None
    assert (limit(n_predict=0), limit(n_predict=3, max_tokens=5)) == (0, 3)
    assert limit(n_predict=-1, max_tokens=5) == 5


def test_every_sampler_at_its_neutral_value_asks_for_nothing(sent, path):
    neutral = {
        **dict.fromkeys(("dynatemp_range", "xtc_probability", "dry_multiplier", "mirostat"), 0),
        **dict.fromkeys(("top_a", "top_n_sigma", "min_keep", "min_tokens", "n_probs"), 0),
        **dict.fromkeys(("typical_p", "tfs_z", "tfs", "dynatemp_exponent", "n"), 1),
        **dict.fromkeys(("repeat_last_n", "seed", "id_slot", "dry_penalty_last_n"), -1),
        "xtc_threshold": 0.1,
        "dry_base": 1.75,
        "mirostat_tau": 5,
        "adaptive_target": -0.01,
        "grammar": "",
        "json_schema": None,
        "logit_bias": [],
        "lora": [],
        "image_data": [],
        "ignore_eos": False,
        "cache_prompt": True,
        "timings_per_token": True,
        "reasoning_format": "auto",
        "return_progress": True,
        "dry_sequence_breakers": ["\n"],
        "samplers": [
            "penalties",
            "dry",
            "top_n_sigma",
            "top_k",
            "typ_p",
            "top_p",
            "min_p",
            "xtc",
            "temperature",
        ],
    }
    request, plain = sent(path, **INPUT, **neutral), sent(path, **INPUT)
    request.id, request.trace_id = plain.id, plain.trace_id
    assert request == plain


def test_a_sampler_that_is_not_listed_is_off(sent):
    options = {"top_k": 9, "top_p": 0.5, "min_p": 0.1, "temperature": 0.5, "repeat_penalty": 1.2}
    off = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "typical_p": 1}
    expected = pb.Sampling(top_k=9, top_p=1, min_p=0, temperature=0.5, **off)
    for samplers in (["Top-K", "dry", "temp"], "kdt"):
        assert sent(CHAT, **INPUT, **options, samplers=samplers).sampling == expected
    assert sent(CHAT, **INPUT, top_k=9, top_p=1, samplers=["top_p", "top_k"]).sampling.top_k == 9


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"mirostat": 2}, "mirostat: this option is not supported"),
        ({"top_n_sigma": 1}, "top_n_sigma: "),
        ({"adaptive_target": 0.5}, "adaptive_target: "),
        ({"post_sampling_probs": True}, "post_sampling_probs: "),
        ({"samplers": "pk", "top_k": 9, "top_p": 0.5}, "samplers: this order"),
        ({"grammar": "root ::= [a]", "json_schema": {}}, "grammar: give either"),
        ({"json_schema": {}, "response_format": {"type": "json_object"}}, "json_schema: give"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens: expected at most"),
        ({"max_tokens": -2}, "max_tokens: expected integer >= -1"),
        ({"logit_bias": [[1, True]]}, "logit_bias: expected a number, or false"),
        ({"logit_bias": [[1]]}, "logit_bias[0]: "),
        ({"logit_bias": [["a", 1]] * 257}, "logit_bias: expected at most 256 texts"),
    ],
)
def test_refusals(refusal, path, fields, words):
    assert words in refusal(path, **INPUT, **fields)


def test_timings_come_last(coordinator, worker, path, stream):
    worker.script = [ACCEPT, say(content="Hi."), finish(draft_tokens=4, accepted_draft_tokens=3)]
    for usage in (False, True):
        body = {"model": worker.model, "stream": stream, "stream_options": {"include_usage": usage}}
        timings = sse_events(coordinator.http.post(path, json=body | INPUT))[-1]["timings"]
        counts = {name: n for name, n in timings.items() if "_n" in name}
        expected = {"cache_n": 4, "prompt_n": 6, "predicted_n": 5}
        assert counts == expected | {"draft_n": 4, "draft_n_accepted": 3}
        assert timings["prompt_per_token_ms"] == pytest.approx(timings["prompt_ms"] / 6, abs=0.001)


def test_a_text_is_biased_by_its_tokens(scripted):
    def reply(**fields):
        body = chat_body("harmony", logprobs=True, max_tokens=40, **fields)
        return scripted().http.post(CHAT, json=body).json()["choices"][0]["message"]

    assert "answer" in reply()["content"]
    assert "answer" not in reply(logit_bias=[[" answer", False]])["content"]


def test_a_prompt_that_opens_no_turn(scripted):
    def prompt(**fields):
        return scripted().http.post("/apply-template", json=chat_body("think", **fields)).json()

    closed = prompt(add_generation_prompt=False)["prompt"]
    assert prompt()["prompt"].removeprefix(closed).startswith("<|im_start|>assistant")
