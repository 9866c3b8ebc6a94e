"""One round of each kind of work. Equal rounds send equal requests to any server."""

import re
import time
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from functools import partial
from itertools import pairwise
from multiprocessing.pool import ThreadPool
from random import Random
from threading import Event
from typing import NamedTuple, TypeVar

from runner.cli.bench import texts
from runner.cli.bench.client import BenchClient, Messages, TimedReply

Figures = dict[str, float]
Result = TypeVar("Result")

# Decoded greedily, a small model soon repeats itself, which would flatter speculation.
_PROSE_TEMPERATURE = 0.7
_EDIT_TOKENS = 256
_TURN_TOKENS = 32
_TEXT = re.compile(rb'"(?:content|reasoning|reasoning_content)": ?"[^"]')


class Round(NamedTuple):
    seed: int
    number: int

    def random(self, work: str) -> Random:
        return Random(f"{self.seed} {self.number} {work}")


def prose(client: BenchClient, this: Round, requests: int, tokens: int) -> Figures:
    random = this.random(f"prose {requests}")
    prompts = [[_user(texts.story_request(random))] for _ in range(requests)]
    chats = [partial(client.chat, prompt, tokens, _PROSE_TEMPERATURE) for prompt in prompts]
    return totals(_concurrently(chats))


def edit(client: BenchClient, this: Round) -> Figures:
    """`copied` is the percentage of the reply that came from the code, in runs of 12 characters."""
    request, code = texts.edit_request(this.random("edit"), this.seed + this.number)
    reply = client.chat([_user(request)], _EDIT_TOKENS)
    blocks = SequenceMatcher(None, code, reply.content, autojunk=False).get_matching_blocks()
    copied = sum(block.size for block in blocks if block.size >= 12)
    return totals([reply]) | {"copied": 100 * copied / max(1, len(reply.content))}


def code(client: BenchClient, this: Round, tokens: int) -> Figures:
    """New code, which the prompt does not hold."""
    return totals([client.chat([_user(texts.code_request(this.random("code")))], tokens)])


def deep(client: BenchClient, this: Round, system_tokens: int, tokens: int) -> Figures:
    """Decoding after a long system prompt. All rounds share it, so only the first prefills it."""
    system = _system(Round(this.seed, 0).random("deep"), system_tokens)
    request = texts.story_request(this.random("deep"))
    reply = client.chat([system, _user(request)], tokens, _PROSE_TEMPERATURE)
    decoding = max(reply.seconds - reply.first_token, 1e-6)
    return totals([reply]) | {"decoded_per_second": (reply.tokens - 1) / decoding}


def agents(client: BenchClient, this: Round, count: int, turns: int, system_tokens: int) -> Figures:
    """All start at once, on a system prompt that the server has not seen."""
    random = this.random("agents")
    system = _system(random, system_tokens)

    def converse(script: list[str]) -> list[TimedReply]:
        history, replies = [system], []
        for words in script:
            history.append(_user(words))
            replies.append(client.chat(history, _TURN_TOKENS))
            history.append({"role": "assistant", "content": replies[-1].content or "Done."})
        return replies

    scripts = [
        [f"{texts.instructions(random, 36)} {texts.question(random)}" for _ in range(turns)]
        for _ in range(count)
    ]
    conversations = _concurrently([partial(converse, script) for script in scripts])
    return totals([reply for replies in conversations for reply in replies])


def cached(client: BenchClient, this: Round, system_tokens: int) -> Figures:
    """A new system prompt, and then the same with another question."""
    random = this.random("cached")
    system = _system(random, system_tokens)
    cold, warm = [
        client.chat([system, _user(f"{opening} {texts.question(random)}")], 4)
        for opening in ("First:", "Next:")
    ]
    return totals([cold, warm]) | {
        "cold_ms": cold.first_token * 1e3,
        "cached_ms": warm.first_token * 1e3,
        "speedup": cold.first_token / warm.first_token,
    }


def pause(client: BenchClient, this: Round, prompt_tokens: int) -> Figures:
    """The longest silence in a stream, from a long prompt's sending to its answer."""
    random = this.random("pause")
    long_prompt = [_system(random, prompt_tokens), _user(texts.question(random))]
    story: Messages = [_user(texts.story_request(random))]
    streaming, answered = Event(), Event()

    def on_data(data: bytes) -> bool:
        if not _TEXT.search(data):
            return False
        streaming.set()
        return answered.is_set()

    def listen() -> list[TimedReply]:
        # A story that ends too soon is followed by another, whose wait counts as a pause.
        replies = []
        try:
            while not answered.is_set():
                replies.append(client.chat(story, 1024, _PROSE_TEMPERATURE, until=on_data))
                streaming.set()
        finally:
            streaming.set()
        return replies

    def interrupt() -> list[TimedReply]:
        streaming.wait()
        try:
            return [client.chat(long_prompt, 1)]
        finally:
            answered.set()

    stories, [long] = _concurrently([listen, interrupt])
    moments = [moment for reply in stories for moment in reply.arrivals]
    moments.append(max(long.ended, *(reply.ended for reply in stories)))
    return totals([long]) | {"pause_ms": longest_gap(moments, long.sent, long.ended) * 1e3}


def longest_gap(moments: Sequence[float], start: float, end: float) -> float:
    """Of the gaps between `moments` that overlap the span."""
    gaps = (after - before for before, after in pairwise(moments) if after > start and before < end)
    return max(gaps, default=end - start)


def totals(replies: Sequence[TimedReply]) -> Figures:
    """The time runs from the first request to the last reply's end, so it includes the prompts."""
    seconds = max(reply.ended for reply in replies) - min(reply.sent for reply in replies)
    tokens = sum(reply.tokens for reply in replies)
    return {
        "seconds": seconds,
        "tokens": tokens,
        "tokens_per_second": tokens / seconds,
        "first_token_ms": sum(reply.first_token for reply in replies) / len(replies) * 1e3,
        "prompt_tokens": sum(reply.prompt_tokens for reply in replies),
        "cached_tokens": sum(reply.cached_tokens for reply in replies),
    }


def _concurrently(jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    # Its threads are daemons, so Ctrl-C does not wait for replies.
    with ThreadPool(len(jobs)) as pool:
        started = []
        for job in jobs:
            started.append(pool.apply_async(job))
            time.sleep(0.001)  # a burst would overflow a short listen queue, and lose a second
        return [job.get() for job in started]


def _system(random: Random, tokens: int) -> dict[str, str]:
    return {"role": "system", "content": texts.instructions(random, tokens)}


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}
