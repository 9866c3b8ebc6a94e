import random

import pytest

from runner.errors import PromptTooLong
from runner.prompts.truncation import choose_cut, shortened
from tests.support.prompts import assistant, call, chat, result, system, user
from tutti_proto import generation_pb2 as pb

CONTEXT = 4000


def length(said):
    return len(said.context) + sum(len(message.content) + 4 for message in said.messages)


def fit(said, reply=CONTEXT):
    """The cut, and how many renders it took."""
    measured = set()

    def measure(cut):
        measured.add(cut)
        if (tokens := length(shortened(said, cut))) > CONTEXT:
            raise PromptTooLong(tokens, CONTEXT)
        return tokens

    return choose_cut(said, measure, CONTEXT, reply), len(measured)


def test_a_chat_that_leaves_room_for_its_reply_is_rendered_once_and_whole():
    said = chat(user("a" * 3700), assistant("b"), user("c")).chat
    assert fit(said, reply=100) == (0, 1)
    assert fit(said)[0] == 2


@pytest.mark.parametrize("seed", range(5))
def test_a_growing_chat_keeps_what_it_must_and_is_seldom_cut_anew(seed):
    rng, said, cuts = random.Random(seed), chat(system("Be brief.")).chat, []

    def text():
        return "x" * rng.randrange(1, 60)

    for turn in range(250):
        said.messages.append(user(text()))
        if rng.random() < 0.3:
            said.messages.append(assistant("", call(f"c{turn}")))
            said.messages.extend([user("Wait")] * (rng.random() < 0.3))
            said.messages.append(result(text(), f"c{turn}"))
        cut, renders = fit(said)
        kept = shortened(said, cut)
        assert kept.messages[-1] == said.messages[-1]
        assert [m for m in kept.messages if m.role == pb.ROLE_SYSTEM] == [
            m for m in said.messages if m.role == pb.ROLE_SYSTEM
        ]
        calls = {each.id for message in kept.messages for each in message.calls}
        assert {m.call_id for m in kept.messages if m.role == pb.ROLE_TOOL} == calls
        assert length(kept) <= CONTEXT * 0.9
        assert not cut or length(kept) >= CONTEXT * 0.6
        assert renders <= 8
        cuts.append(cut)
        said.messages.extend([assistant(text()), *[system("Also")] * (turn % 100 == 5)])
    assert cuts == sorted(cuts)
    assert 5 < len(set(cuts)) < 50


def test_a_long_tool_loop_keeps_its_question_and_whole_steps():
    steps = [
        m for n in range(9) for m in (assistant("", call(f"c{n}")), result("r" * 900, f"c{n}"))
    ]
    said = chat(user("Old"), assistant("Yes"), user("Do it"), *steps).chat
    assert list(shortened(said, fit(said)[0]).messages) == [user("Do it"), *steps[-6:]]


def test_more_messages_than_tokens_cost_no_render():
    said = chat(*[user(""), assistant("")] * 20_000, user("Hi")).chat
    cut, renders = fit(said)
    assert renders <= 8
    assert CONTEXT * 0.6 < length(shortened(said, cut)) < CONTEXT


def test_earlier_tokens_lose_their_start_but_for_the_first_few():
    said = chat(user("Hi"), thinking=False).chat
    said.context.extend(range(9000))
    kept = shortened(said, fit(said)[0])
    assert (kept.context[:4], kept.context[-1], kept.HasField("thinking")) == (
        [0, 1, 2, 3],
        8999,
        True,
    )
    assert CONTEXT * 0.6 < length(kept) < CONTEXT * 0.9
