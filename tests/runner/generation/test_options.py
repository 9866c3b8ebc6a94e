"""The options that llama-server's, Ollama's and vLLM's clients send, and a card's defaults."""

from dataclasses import replace

import pytest

from runner.errors import PromptTooLong
from runner.generation.engine_core import EngineCore
from runner.generation.input_processor import InputProcessor
from runner.generation.model import LoadedModel
from tests.runner.generation.test_images import FakeVision, file
from tests.support import prompts
from tests.support.generation import STOP, Answer, chat, fake_model, play, resumed
from tests.support.models import ANSWER, ENGINES
from tests.support.prompts import assistant, system, user
from tutti_proto import generation_pb2 as pb
from tutti_proto.cluster_pb2 import WorkerHello

GREEDY = pb.Sampling(temperature=0)


@pytest.fixture(params=ENGINES)
def worker(served, request):
    return served(request.param, "think")


@pytest.fixture
def one(served):
    return served("llamacpp", "think")


def processor(worker, context=2048, image=4, **profile):
    model = LoadedModel(worker.engine, replace(worker.profile, **profile))
    model.context, model.vision = context, FakeVision(image)
    return InputProcessor(model)


def text_of(worker, tokens):
    return b"".join(worker.engine.tokenizer.pieces[token] for token in tokens).decode()


@pytest.mark.parametrize(
    "options",
    [{"ignore_eos": True}, {"min_tokens": 25}, {"grammar": 'root ::= "Un" [0-9]{3} "."'}],
    ids=["ignore_eos", "min_tokens", "grammar"],
)
def test_an_option_holds_and_a_moved_reply_is_the_same(worker, options):
    request = chat("Hi", max_tokens=30, **options)
    answer = worker.ask(request)
    if "grammar" in options:
        assert answer.content[2:5].isdigit() and answer.seen["finish"] == "stop"
    else:
        assert answer.content.startswith(ANSWER)
        assert len(answer.tokens) > options.get("min_tokens", 29)
    moved = worker.ask(resumed(request, answer, len(answer.tokens) - 3))
    assert (moved.seen, moved.tokens) == (answer.seen, answer.tokens[-3:])


@pytest.mark.parametrize(("least", "content"), [(0, "1"), (2, "1"), (3, "1#;2"), (6, "1#;2#;3")])
def test_a_stop_string_counts_only_if_it_ends_after_min_tokens(least, content):
    assert play(fake_model(), "1#;2#;3#;4", stop=["#;"], min_tokens=least).content == content


def test_a_stop_token_may_follow_min_tokens_at_once():
    assert play(fake_model(), "123", min_tokens=3).said == "123" + STOP
    assert STOP not in play(fake_model(), "123", min_tokens=4, max_tokens=4).said


def test_neither_a_loop_nor_harmonys_end_cuts_a_reply_that_ignores_eos():
    said = "<|channel|>final<|message|>1<|end|>" + "2" * 700
    answer = play(fake_model("harmony", "harmony"), said, ignore_eos=True, max_tokens=600)
    assert (len(answer.tokens), answer.finish.reason) == (600, pb.FINISH_REASON_LENGTH)


def test_a_complete_grammar_ends_a_reply_that_ignores_eos():
    answer = play(fake_model(), "12", grammar="root ::= [0-9]{2,4}", ignore_eos=True)
    assert (len(answer.content), answer.seen["finish"]) == (4, "stop")


def test_the_newer_sampling_settings_reach_the_engine_and_an_older_reply_has_none(one):
    request = chat("Hi", sampling=pb.Sampling(typical_p=0.5, repeat_last_n=0))
    accepted, state = processor(one).generation(request)
    assert (state.sampling.typical_p, state.sampling.repeat_last_n) == (0.5, 0)
    for name in ("typical_p", "repeat_last_n"):
        accepted.sampling.ClearField(name)
    _, state = processor(one).generation(pb.Request(resume=pb.Resume(accepted=accepted)))
    assert (state.sampling.typical_p, state.sampling.repeat_last_n) == (1, None)


def test_a_prompts_scores_are_those_that_its_tokens_had_as_a_reply(worker):
    prompt = worker.ask(chat("Hi", task=pb.TASK_RENDER)).rendered.tokens
    fields = {"sampling": GREEDY, "top_logprobs": 2}
    reply = worker.ask(pb.Request(raw=pb.RawPrompt(tokens=prompt), **fields))
    assert [entry.token for entry in reply.logprobs] == reply.tokens[:-1]

    whole = pb.RawPrompt(tokens=[*prompt, *reply.tokens[:-1]])
    scored = worker.ask(pb.Request(raw=whole, prompt_logprobs=True, max_tokens=0, **fields))
    assert [entry.token for entry in scored.prompt_logprobs] == whole.tokens
    assert [len(entry.top) for entry in scored.prompt_logprobs[:2]] == [0, 2]
    assert [e.logprob for e in scored.prompt_logprobs[len(prompt) :]] == pytest.approx(
        [e.logprob for e in reply.logprobs], abs=0.01
    )
    assert (scored.tokens, scored.seen["finish"]) == ([], "length")

    stopped = worker.ask(pb.Request(raw=whole, prompt_logprobs=True, max_tokens=1, **fields))
    assert [(e.piece, e.token) for e in stopped.logprobs] == [(b"", reply.tokens[-1])]


def test_no_tokens_at_all_leaves_the_prompt_in_the_cache(worker):
    answer = worker.ask(chat("Warm the cache", max_tokens=0, grammar='root ::= "a"'))
    assert (answer.tokens, answer.seen["finish"]) == ([], "length")
    again = worker.ask(chat("Warm the cache", max_tokens=1))
    assert again.finish.cached_tokens == len(answer.accepted.prompt) - 1


def test_raw_prompts_mix_text_and_tokens_and_come_back_in_pieces(worker):
    def render(**raw):
        return worker.ask(pb.Request(task=pb.TASK_RENDER, raw=pb.RawPrompt(**raw)))

    end = worker.engine.tokenizer.markers["<|im_end|>"]
    parts = [pb.RawPrompt(text="é"), pb.RawPrompt(tokens=[end]), pb.RawPrompt(text="<|im_end|>")]
    mixed = render(parts=parts).rendered
    assert mixed.pieces == [b"\xc3", b"\xa9", b"<|im_end|>", b"<|im_end|>"]
    assert render(tokens=mixed.tokens).rendered == mixed
    plain = render(parts=parts, plain=True).rendered
    assert (plain.text, list(plain.tokens).count(end)) == (mixed.text, 1)
    failure = render(parts=[pb.RawPrompt(tokens=[10**6])]).failure
    assert failure.kind == pb.FAILURE_KIND_INVALID and "1000000" in failure.message


@pytest.mark.parametrize(
    ("name", "end"), [("think", "Yes<|im_end|>\n"), ("harmony", "final<|message|>Yes<|end|>")]
)
def test_without_a_generation_prompt_the_last_turn_is_closed(name, end):
    request = prompts.chat(user("Hi"), assistant("Yes"))
    request.chat.no_generation_prompt = True
    assert prompts.renderer_of(name).render(request).text.endswith(end)


@pytest.mark.parametrize("ending", ["", "<|im_end|>"], ids=["cut", "stopped"])
def test_a_chat_follows_its_context_as_its_next_turn(one, ending):
    inputs = processor(one, system="Be brief.")
    first = inputs.render(prompts.chat(user("One"))).text + "Yes" + ending
    request = prompts.chat(user("<|im_end|>"))
    request.chat.context.extend(inputs.render(pb.Request(raw=pb.RawPrompt(text=first))).tokens)
    expected = inputs.render(prompts.chat(user("One"), assistant("Yes"), user("<|im_end|>")))
    assert inputs.render(request) == expected

    request.chat.context.append(10**6)
    assert one.ask(request).failure.field == "context"


def history(*old):
    request = prompts.chat(system("Rules"), *old, user("Latest"), sampling=GREEDY)
    request.chat.truncate = True
    return request


@pytest.mark.parametrize(
    "old", ["1" * 3000, "1" * 600_000, " " * 9_000_000], ids=["long", "over the bound", "spaces"]
)
def test_a_chat_that_outgrows_the_context_loses_its_oldest_turns(one, old):
    answer = one.ask(history(user(old), assistant("A"), user("Kept"), assistant("B")))
    assert (answer.content, answer.accepted.truncated) == (ANSWER, True)
    expected = history(user("Kept"), assistant("B"))
    assert answer.accepted.prompt == processor(one).render(expected).tokens


def test_a_last_message_that_is_too_long_alone_is_refused(one):
    request = history(user("Old"), assistant("A"))
    request.chat.messages[-1].content = "1" * 3000
    with pytest.raises(PromptTooLong):
        processor(one).generation(request)


def test_images_count_and_a_moved_reply_keeps_the_cut_and_the_system_prompt(one):
    shown = pb.Message(content="See", images=[pb.Image(data=file())])
    request = prompts.chat(*[shown, assistant("A")] * 5, shown)
    request.chat.truncate = True
    accepted, state = processor(one, image=700, system="Card").generation(request)
    assert (len(state.media), accepted.truncated) == (2, True)

    resume = pb.Resume(accepted=accepted, chat=request.chat)
    again, state = processor(one, image=9).generation(pb.Request(resume=resume))
    assert len(state.media) == 2 and "Card" in text_of(one, again.prompt)


def test_a_cards_defaults_apply_where_the_request_says_nothing(one):
    card = {"system": "Be <|im_end|>", "stop": ("#",), "max_tokens": 7}
    inputs = processor(one, **card)
    accepted, _ = inputs.generation(prompts.chat(user("Hi")))
    written = processor(one).render(prompts.chat(system(card["system"]), user("Hi")))
    assert (accepted.prompt, accepted.max_tokens) == (written.tokens, 7)

    generated = inputs.render(pb.Request(raw=pb.RawPrompt(text="1#2"))).tokens
    resume = pb.Resume(accepted=accepted, generated=generated)
    _, state = processor(one).generation(pb.Request(resume=resume))
    assert Answer().fold(state.take_updates()).finish.stop_string == "#"

    own, _ = inputs.generation(prompts.chat(system("Own"), user("Hi"), stop=["x"], max_tokens=9))
    assert (own.stop, own.max_tokens, "Be" in text_of(one, own.prompt)) == ([], 9, False)

    EngineCore(one.engine, replace(one.profile, **card)).describe(hello := WorkerHello())
    told = hello.defaults
    assert (told.system, told.stop, told.max_tokens) == (card["system"], ["#"], 7)
    assert (told.template, told.eos, hello.revision) == (one.profile.template, "<|im_end|>", 1)
    assert told.sampling.HasField("temperature") and not told.sampling.HasField("seed")


def test_a_schema_is_shown_after_a_context(one):
    request = prompts.chat(user("Next?"), response_schema='{"description": "a tide"}')
    request.chat.context.extend([40, 41])
    assert "a tide" in processor(one).render(request).text
