"""Decides where a grammar constrains a reply, and when its reasoning is closed by force.

The state follows from the tokens alone, forced ones too, so a replay arrives at the same state.
"""

import codecs
from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from parsers import Call, CallDelta, Content, Event, Opening, Phase
from runner.errors import InvalidRequest
from runner.generation.grammar import sandbox
from runner.generation.grammar.compiler import CompiledGrammar
from runner.generation.grammar.matcher import GrammarError, Matcher
from runner.generation.model import LoadedModel
from runner.generation.output_processor import OutputProcessor
from runner.prompts.grammar import Constraints, Entry, Key, ReplyGrammar, Rule
from runner.prompts.grammar.lark import Gbnf, Lark

_LONGEST_OPENER = 32  # tokens, if it is spelled a byte at a time
_MAX_OVERRUN = 3  # tokens past the thinking budget, to finish a character


class GuidedDecoder:
    def __init__(
        self,
        model: LoadedModel,
        grammar: ReplyGrammar,
        output: OutputProcessor,
        tokens: Sequence[int],
        budget: int | None,
    ) -> None:
        """Compiles all that the reply may need, so none of it falls to the engine's thread."""
        constraints = self._constraints = grammar.constraints
        has_schemas = constraints.constrains_answer or constraints.constrains_calls
        if has_schemas and (error := sandbox.call("grammar_error", grammar)):
            raise GrammarError(error)
        self._compiled = CompiledGrammar(model.compiler, grammar.lark, grammar.rules())
        self._arguments = _compile_arguments(model, constraints)
        self.guided = has_schemas or budget is not None  # masks or forced tokens are expected
        self.active = self.guided or grammar.calls_unoffered  # if not, it need not see the tokens
        self.finished = False  # the grammar's last rule is complete
        self._model, self._grammar, self._output, self._tokens = model, grammar, output, tokens
        self._whole = isinstance(constraints.content, Gbnf) and constraints.content.names_tokens
        self._budget, self._overrun = budget, 0
        self._forced: deque[int] = deque()
        self._after_forced = Entry.CLOSED
        self._matcher: Matcher | None = None
        self._last = False
        self._trigger = 0  # bytes that must still match before the matcher is enforced

    def start(self, opening: Opening) -> None:
        phase = self._output.phase
        if self._whole:
            self._enter(Entry.ANSWER)
        elif phase is Phase.REASONING or not self._constraints.constrains_answer:
            self._check_budget()
        elif phase is Phase.FRAMING:
            self._enter(Entry.TURN)
        elif self._constraints.required:
            self._retry(Entry.CLOSED)
        elif opening is Opening.WITHIN_CONTENT and not isinstance(self._constraints.content, Gbnf):
            self._continue_content()
        else:
            self._enter(Entry.ANSWER)

    def end_reasoning(self) -> bool:
        """Close reasoning now, and whenever it opens again. False if that was tried already."""
        tried, self._budget = self._budget == 0, 0
        self.guided = self.active = True
        self._check_budget()
        return not tried

    def forced(self) -> Sequence[int]:
        if self._forced:
            return self._forced
        return self._matcher.forced() if self._matcher and not self._trigger else ()

    def mask(self) -> NDArray[np.int32] | None:
        return self._matcher.mask() if self._matcher and not self._trigger else None

    def will_allow(self, name: str) -> bool:
        """Whether the open call is sure not to be rejected when it is whole."""
        if function := self._constraints.functions.get(name):
            return not function.constrained or bool(self._matcher and not self._trigger)
        return self._allows_name(name)

    def advance(self, token: int, events: list[Event]) -> list[Event]:
        """Take a token that the parser has read. Returns those of its events to emit."""
        if self._forced:
            self._forced.popleft()
            if not self._forced:
                self._output.closing = False
                self._enter(self._after_forced)
            return events
        if self._matcher and not self._trigger:
            self._consume(self._matcher, token)
        else:
            self._match_trigger(token)
            events = self._check_unconstrained(token, events)
        self._check_budget()
        return events

    def _consume(self, matcher: Matcher, token: int) -> None:
        matcher.consume(token)
        reasoning = self._output.phase is Phase.REASONING and not self._whole
        if reasoning or matcher.stopped:
            self._matcher = None
            self.finished = self._last and not reasoning

    def _match_trigger(self, token: int) -> None:
        if self._matcher and self._matcher.try_consume([token]):
            self._trigger = max(0, self._trigger - _nonspace_length(self._model.piece(token)))
        else:
            self._matcher = None

    def _check_unconstrained(self, token: int, events: list[Event]) -> list[Event]:
        """After a token that had no mask: reject a bad call or an early stop, or enter a rule."""
        output, constrained = self._output, self._constraints.constrains_answer
        if output.phase is output.previous and Call not in map(type, events):
            return events
        rejected = [
            event for event in events if isinstance(event, Call) and not self._allows(event)
        ]
        kept = [event for event in events if event not in rejected]
        header = output.parser.header if output.phase is Phase.CALL else None
        unoffered = header and header.recipient and not self._allows_name(header.recipient)
        unanswered = constrained and output.phase is Phase.DONE and Call not in map(type, kept)
        if rejected or unoffered or unanswered:
            invalid = any(call.name in self._constraints.functions for call in rejected)
            kept = [event for event in kept if not isinstance(event, CallDelta)]
            return kept + self._retry(Entry.RETRY if invalid and not constrained else Entry.CLOSED)
        if output.phase in (output.previous, Phase.DONE):
            return events
        if constrained:
            if token not in self._model.marker_ids:
                # What follows a spelled closer in the same token had no mask.
                events = [event for event in events if not isinstance(event, Content)]
                events += output.restart(Opening.ANSWER)
            self._enter(Entry.REASONED, self._grammar.reasoned(self._model.piece(token)))
        elif output.phase is Phase.CALL and self._constraints.constrains_calls:
            self._enter(*self._grammar.call(header, self._recent(_LONGEST_OPENER)))
        return events

    def _allows(self, call: Call) -> bool:
        if call.name in self._arguments.rules:
            return self._arguments.matches(call.name, call.arguments)
        return self._allows_name(call.name)

    def _allows_name(self, name: str) -> bool:
        """A client with tools can answer a wrong name, but not a call of a built-in tool."""
        functions = self._constraints.functions
        builtin = self._grammar.calls_unoffered and (name in ("python", "browser") or "." in name)
        return name in functions or (
            bool(functions) and not self._constraints.required and not builtin
        )

    def _retry(self, entry: Entry) -> list[Event]:
        """Undo a stop or a call. Its tokens stay, since an engine may have computed them."""
        output = self._output
        closing = self._grammar.closing(reasoning=output.previous is Phase.REASONING, empty=False)
        within = Opening.WITHIN_CONTENT if output.has_content else Opening.WITHIN_REASONING
        reasoning = output.restart(within if closing else Opening.ANSWER)
        self._force(closing, entry)
        return reasoning

    def _check_budget(self) -> None:
        output, budget = self._output, self._budget
        if budget is None or output.phase is not Phase.REASONING or self._forced or self._whole:
            return
        if output.reasoning_tokens >= budget:
            tail = self._recent(3)[-3:]
            mid_character = codecs.utf_8_decode(tail, "ignore", False)[1] < len(tail)
            if mid_character and self._overrun < _MAX_OVERRUN:
                self._overrun += 1
                return
            just_opened = output.previous is Phase.FRAMING
            self._force(self._grammar.closing(reasoning=True, empty=just_opened), Entry.CLOSED)

    def _force(self, text: str, then: Entry) -> None:
        self.guided = self.active = True
        self._matcher = None
        self._forced, self._after_forced = deque(self._model.compiler.tokenize(text.encode())), then
        self._output.closing = bool(text)
        if not text:
            self._enter(then)

    def _enter(self, key: Key, written: bytes = b"") -> None:
        self._matcher = self._compiled.enter(key, written)
        if self._matcher:
            rule = self._compiled.rules[key]
            self._last, self._trigger = rule.last, max(0, rule.trigger - _nonspace_length(written))
            self.finished = rule.last and self._matcher.stopped

    def _continue_content(self) -> None:
        """The prompt's last text is the start of the answer, perhaps after a line with the role."""
        markers = self._model.marker_ids
        count = next((n for n, t in enumerate(reversed(self._tokens)) if t in markers), None)
        text = self._recent(len(self._tokens) if count is None else count).lstrip()
        for written in filter(None, (text, text.partition(b"\n")[2].lstrip())):
            self._enter(Entry.ANSWER, written)
            if self._matcher:
                return
        raise InvalidRequest(
            "The last assistant message is not the start of one line of JSON that satisfies "
            "response_format, so it cannot be continued. Remove one or the other.",
            "response_format",
        )

    def _recent(self, count: int) -> bytes:
        return self._model.decode(self._tokens[max(0, len(self._tokens) - count) :])


def _compile_arguments(model: LoadedModel, constraints: Constraints) -> CompiledGrammar:
    """For checking a whole call that was written with no mask."""
    lark = Lark({})
    rules: dict[Key, Rule] = {
        name: Rule(lark.free_json(function.schema), last=True)
        for name, function in constraints.functions.items()
        if function.constrained
    }
    return CompiledGrammar(model.compiler, lark, rules)


def _nonspace_length(text: bytes) -> int:
    return len(b"".join(text.split()))
