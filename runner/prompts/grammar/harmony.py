"""A Harmony turn: messages of reasoning, then one answer or one call."""

from parsers import Header
from parsers.harmony_header import CHANNEL, CONSTRAIN, END, MESSAGE, START
from runner.prompts.conversation import Tool
from runner.prompts.grammar.interface import Entry, Function, Key, ReplyGrammar, Rule
from runner.prompts.grammar.lark import ANY_OBJECT, ANY_TEXT, either, literal
from runner.prompts.harmony.builtins import is_native

_CALL_CHANNEL = '("commentary" | "analysis")'


class HarmonyGrammar(ReplyGrammar):
    calls_unoffered = True

    def rules(self) -> dict[Key, Rule]:
        constraints = self.constraints
        calls = [
            f"{_CALL_CHANNEL} {to} {self._type} {body}" for to, body in self._addressed_bodies()
        ]
        endings = calls if constraints.required else [self._answer(), *calls]
        rules: dict[Key, Rule] = {
            Entry.CLOSED: Rule(either(endings), constraints.constrains_answer)
        }
        if constraints.constrains_answer:
            thought = f'"analysis" {self.lark.mark(MESSAGE)}'
            rules[Entry.TURN] = Rule(self._message([thought, *endings]), last=True)
            # A model that is denied its answer would otherwise open one thought after another.
            later = endings if constraints.required else [thought, *endings]
            rules[Entry.REASONED] = Rule(self._message(later), last=True)
        if constraints.content is not None:
            rules[Entry.ANSWER] = Rule(self.lark.content(constraints.content), last=True)
        for name, function in constraints.functions.items():
            if function.constrained:
                rules[name] = Rule(self._arguments(name, function), last=False)
                rules[Entry.RETRY] = Rule(either(calls), last=True)
        return rules

    def closing(self, *, reasoning: bool, empty: bool) -> str:
        return f"{END}{START}assistant{CHANNEL}"

    def reasoned(self, piece: bytes) -> bytes:
        return piece

    def call(self, header: Header | None, recent: bytes) -> tuple[Key, bytes]:
        return (header and header.recipient) or "", b""

    @property
    def _type(self) -> str:
        constrain = self.lark.mark(CONSTRAIN)
        return self.lark.rule(f'(" "? {constrain} / ?[A-Za-z]{{1,16}}/ | " json" | " code")?')

    def _message(self, after_channel: list[str]) -> str:
        """A header may lack its start, and may name the recipient before the channel."""
        end, start, channel = map(self.lark.mark, (END, START, CHANNEL))
        addressed = [
            f"{to} {channel} {_CALL_CHANNEL} {self._type} {body}"
            for to, body in self._addressed_bodies()
        ]
        headers = either([f"{channel} {either(after_channel)}", *addressed])
        return f'{end}? ({start} "assistant")? {headers}'

    def _answer(self) -> str:
        message, schema = self.lark.mark(MESSAGE), self.constraints.content
        if schema is None:
            return f'"final" {message}'
        # Where there are tools, commentary is the way to a call, and a preamble is no answer.
        channel = '"final"' if self.constraints.functions else '("final" | "commentary")'
        return f"{channel} {self._type} {message} {self.lark.content(schema)}"

    def _addressed_bodies(self) -> list[tuple[str, str]]:
        return [
            (
                literal(f" to={name}" if _native(name, function) else f" to=functions.{name}"),
                f"{self.lark.mark(MESSAGE)} {self._arguments(name, function)}",
            )
            for name, function in self.constraints.functions.items()
        ]

    def _arguments(self, name: str, function: Function) -> str:
        native = _native(name, function)
        if not function.constrained or (native and name == "python"):
            body = ANY_TEXT
        elif native and not function.parameters.get("properties"):
            body = self.lark.json(ANY_OBJECT)
        else:
            body = self.lark.json(function.parameters)
        return f"{body} {self.lark.mark(END)}?"


def _native(name: str, function: Function) -> bool:
    return is_native(Tool(name, "", function.parameters))
