"""Decides where a reply is free, where a grammar holds it, and when its reasoning is closed.

Its state follows from the tokens alone, forced ones too, so a replay arrives at the same state.
"""

import codecs
from collections import deque
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from parsers import Call, Content, Event, Opening, Phase
from runner.errors import InvalidRequest
from runner.generation.grammar.compiler import Grammar
from runner.generation.grammar.matcher import Matcher
from runner.generation.model import LoadedModel
from runner.generation.reply import Reply
from runner.prompts.framing.frame import Frame, Key, Place

_LONGEST_OPENER = 32  # tokens, if it is spelled a byte at a time
_CHARACTER_GRACE = 3  # tokens by which closing waits for a character to be whole


class Steering:
    def __init__(
        self,
        model: LoadedModel,
        frame: Frame,
        reply: Reply,
        tokens: Sequence[int],
        budget: int | None,
    ) -> None:
        demand = self._demand = frame.demand
        self._forbids = demand.forbidden and frame.calls_unoffered
        constrains = demand.binds_answer or demand.holds_calls or self._forbids
        self.active = constrains or budget is not None  # if not, it need not see the tokens
        self.finished = False  # the grammar has all that it asked for
        self._model, self._frame, self._reply, self._tokens = model, frame, reply, tokens
        self._budget = budget
        self._grace = _CHARACTER_GRACE
        self._owed: deque[int] = deque()  # forced tokens that lead to the place `_then`
        self._then = Place.CLOSED
        self._matcher: Matcher | None = None
        self._last = False
        self._unproven = 0

    @cached_property
    def _grammar(self) -> Grammar:
        return Grammar(self._model.compiler, self._frame.grammar, self._frame.rules())

    def start(self, opening: Opening) -> None:
        if not self.active:
            return
        _ = self._grammar  # compiled now, away from the engine's thread
        phase = self._reply.phase
        if phase is Phase.REASONING or not self._demand.binds_answer:
            self._check_budget()
        elif phase is Phase.FRAMING:
            self._enter(Place.TURN)
        elif self._demand.required:
            self._go_back(Place.CLOSED)
        elif opening is Opening.WITHIN_CONTENT:
            self._continue_content()
        else:
            self._enter(Place.ANSWER)

    def end_reasoning(self) -> bool:
        """Close reasoning now, and whenever it opens again. False if that was tried already."""
        tried, self._budget, self.active = self._budget == 0, 0, True
        self._check_budget()
        return not tried

    def forced(self) -> Sequence[int]:
        if self._owed:
            return tuple(self._owed)
        return self._matcher.forced() if self._matcher and not self._unproven else ()

    def mask(self) -> NDArray[np.int32] | None:
        return self._matcher.mask() if self._matcher and not self._unproven else None

    def follow(self, token: int, events: list[Event]) -> list[Event]:
        """Take a token that the parser has read. Returns those of its events that stand."""
        if self._owed:
            self._owed.popleft()
            if not self._owed:
                self._reply.closing = False
                self._enter(self._then)
            return events
        if self._matcher and not self._unproven:
            self._advance(self._matcher, token)
        else:
            self._prove(token)
            events = self._watch(token, events)
        self._check_budget()
        return events

    def _advance(self, matcher: Matcher, token: int) -> None:
        matcher.take(token)
        reasoning = self._reply.phase is Phase.REASONING
        if reasoning or matcher.exhausted:
            self._matcher = None
            self.finished = self._last and not reasoning

    def _prove(self, token: int) -> None:
        if self._matcher and self._matcher.offer([token]):
            self._unproven = max(0, self._unproven - _weight(self._model.piece(token)))
        else:
            self._matcher = None

    def _watch(self, token: int, events: list[Event]) -> list[Event]:
        """Look at a token that no grammar held."""
        reply, bound = self._reply, self._demand.binds_answer
        kept = [event for event in events if not isinstance(event, Call) or self._permits(event)]
        dodged = bound and reply.phase is Phase.DONE and Call not in map(type, kept)
        if dodged or len(kept) < len(events) or (self._forbids and reply.phase is Phase.CALL):
            return kept + self._go_back(Place.CLOSED if bound or self._forbids else Place.RETRY)
        if reply.phase in (reply.previous, Phase.DONE):
            return events
        if bound:
            if token not in self._model.marker_ids:
                # What follows a spelled closer in the same token had no mask.
                events = [event for event in events if not isinstance(event, Content)]
                events += reply.restart(Opening.ANSWER)
            self._enter(Place.REASONED, self._frame.reasoned(self._model.piece(token)))
        elif reply.phase is Phase.CALL and self._demand.holds_calls:
            self._enter(*self._frame.call(reply.parser.header, self._recent(_LONGEST_OPENER)))
        return events

    def _permits(self, call: Call) -> bool:
        function = self._demand.functions.get(call.name)
        if function is None:
            return not (self._demand.required or self._demand.forbidden)
        return not function.held or self._model.compiler.satisfies(call.arguments, function.schema)

    def _go_back(self, place: Place) -> list[Event]:
        """Undo a stop or a call. Its tokens stay, since an engine may have computed them."""
        closing = self._frame.closing(
            reasoning=self._reply.previous is Phase.REASONING, empty=False
        )
        within = Opening.WITHIN_CONTENT if self._reply.has_content else Opening.WITHIN_REASONING
        held = self._reply.restart(within if closing else Opening.ANSWER)
        self._owe(closing, place)
        return held

    def _check_budget(self) -> None:
        reply, budget = self._reply, self._budget
        if budget is None or reply.phase is not Phase.REASONING or self._owed:
            return
        if reply.reasoning_tokens >= budget:
            tail = self._recent(3)[-3:]
            if self._grace and codecs.utf_8_decode(tail, "ignore", False)[1] < len(tail):
                self._grace -= 1
                return
            just_opened = reply.previous is Phase.FRAMING
            self._owe(self._frame.closing(reasoning=True, empty=just_opened), Place.CLOSED)

    def _owe(self, text: str, then: Place) -> None:
        self._matcher = None
        self._owed, self._then = deque(self._model.compiler.tokenize(text.encode())), then
        self._reply.closing = bool(text)
        if not text:
            self._enter(then)

    def _enter(self, key: Key, written: bytes = b"") -> None:
        self._matcher = self._grammar.enter(key, written)
        if self._matcher:
            rule = self._grammar.rules[key]
            self._last, self._unproven = rule.last, max(0, rule.proof - _weight(written))
            self.finished = rule.last and self._matcher.exhausted

    def _continue_content(self) -> None:
        """The prompt's last text is the start of the answer, perhaps after a line with the role."""
        markers = self._model.marker_ids
        count = next((n for n, t in enumerate(reversed(self._tokens)) if t in markers), None)
        text = self._recent(len(self._tokens) if count is None else count).lstrip()
        for written in filter(None, (text, text.partition(b"\n")[2].lstrip())):
            self._enter(Place.ANSWER, written)
            if self._matcher:
                return
        raise InvalidRequest(
            "The last assistant message is not the start of one line of JSON that satisfies "
            "response_format, so it cannot be continued. Remove one or the other.",
            "response_format",
        )

    def _recent(self, count: int) -> bytes:
        return b"".join(map(self._model.piece, self._tokens[max(0, len(self._tokens) - count) :]))


def _weight(text: bytes) -> int:
    return len(b"".join(text.split()))
