"""An engine that only takes time: slots, a queue, a prefix cache and paced tokens."""

import asyncio
import math
import time
from array import array
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from tutti_proto import generation_pb2 as pb
from tutti_proto.cluster_pb2 import Load

WORD = " word"
_BLOCK = 32  # tokens that are cached or evicted together
_CHUNK = 256  # prompt tokens computed in one step


@dataclass(frozen=True)
class Pace:
    slots: int = 4
    decode_speed: float = 40.0  # tokens a second of a lone reply
    prefill_speed: float = math.inf
    batch_cost: float = 0.0  # a step of n replies takes n to this power times a step of one
    cache_tokens: int = 0


@dataclass(slots=True)
class _Sequence:
    length: int
    cached: int
    backlog: int
    generated: int


class MockEngine:
    """Four bytes of a chat make a token, and a reply is WORD, `max_tokens` times."""

    def __init__(self, pace: Pace, send: Callable[[list[pb.Update]], None]) -> None:
        self._pace = pace
        self._send = send
        self._running: dict[int, _Sequence] = {}
        self._waiting: dict[int, _Sequence] = {}
        self._cache: OrderedDict[int, None] = OrderedDict()
        self._work = asyncio.Event()
        self._steps = 0
        self._decode_speed = 0.0

    def submit(self, request: pb.Request) -> None:
        pace = self._pace
        if len(self._running) + len(self._waiting) >= pace.slots + max(4, pace.slots // 2):
            self._send([pb.Update(id=request.id, busy=pb.Busy())])
            return
        text = "".join(message.content for message in request.chat.messages).encode()
        prompt = array("I", request.resume.accepted.prompt or text[: len(text) // 4 * 4])
        cached = self._reuse(prompt)
        backlog = 0 if math.isinf(pace.prefill_speed) else len(prompt) - cached
        seq = _Sequence(request.max_tokens or 16, cached, backlog, len(request.resume.generated))
        updates = [pb.Update(id=request.id, accepted=_accepted(prompt, seq.length))]
        if len(self._running) >= pace.slots:
            self._waiting[request.id] = seq
        else:
            self._running[request.id] = seq
            if not backlog:  # at once, so that a first token's delay is all the router's
                updates.append(self._token(request.id, seq))
        self._send(updates)
        self._work.set()

    def cancel(self, request_id: int) -> None:
        self._running.pop(request_id, None)
        self._waiting.pop(request_id, None)

    def load(self) -> Load:
        prefills = math.isfinite(self._pace.prefill_speed)
        sequences = [*self._running.values(), *self._waiting.values()] if prefills else []
        return Load(
            running=len(self._running),
            waiting=len(self._waiting),
            prefill_backlog=sum(seq.backlog for seq in sequences),
            prefill_speed=min(self._pace.prefill_speed, 1e9) if self._steps else 0,
            decode_speed=self._decode_speed,
            steps=self._steps,
        )

    async def run(self) -> None:
        pace, due = self._pace, 0.0
        while True:
            if not (self._running or self._waiting):
                self._work.clear()
                await self._work.wait()
                due = time.monotonic()
            for request_id in list(self._waiting)[: pace.slots - len(self._running)]:
                self._running[request_id] = self._waiting.pop(request_id)
            decoding = max(len(self._running), 1) ** pace.batch_cost / pace.decode_speed
            due += decoding + self._prefill() / pace.prefill_speed
            await asyncio.sleep(due - time.monotonic())
            self._steps += 1
            self._decode_speed = 1 / decoding
            ready = [each for each in self._running.items() if not each[1].backlog]
            self._send([self._token(*each) for each in ready])

    def _prefill(self) -> int:
        seq = next((seq for seq in self._running.values() if seq.backlog), None)
        if seq is None:
            return 0
        chunk = min(seq.backlog, _CHUNK)
        seq.backlog -= chunk
        return chunk

    def _token(self, request_id: int, seq: _Sequence) -> pb.Update:
        seq.generated += 1
        update = pb.Update(id=request_id, tokens=(seq.generated,), content=WORD)
        if seq.generated >= seq.length:
            del self._running[request_id]
            update.finish.reason = pb.FINISH_REASON_LENGTH
            update.finish.completion_tokens = seq.generated
            update.finish.cached_tokens = seq.cached
        return update

    def _reuse(self, prompt: "array[int]") -> int:
        """Cache the prompt, and return how many of its first tokens were cached already."""
        if not self._pace.cache_tokens:
            return 0
        blocks = [0]
        for end in range(_BLOCK, len(prompt) + 1, _BLOCK):
            blocks.append(hash((blocks[-1], prompt[end - _BLOCK : end].tobytes())))
        hits = sum(block in self._cache for block in blocks[1:])
        for block in reversed(blocks[1:]):  # so that a prompt is evicted from its end
            self._cache[block] = None
            self._cache.move_to_end(block)
        while len(self._cache) * _BLOCK > self._pace.cache_tokens:
            self._cache.popitem(last=False)
        return hits * _BLOCK


def _accepted(prompt: "array[int]", max_tokens: int) -> pb.Accepted:
    return pb.Accepted(prompt=prompt.tolist(), max_tokens=max_tokens)
