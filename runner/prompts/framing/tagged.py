"""A turn in every family but Harmony: tagged reasoning, then an answer or call blocks."""

from collections.abc import Mapping

from parsers import REASONING_FORMATS, Format, Header
from runner.prompts.framing.calls import SYNTAXES, CallSyntax
from runner.prompts.framing.demand import Demand
from runner.prompts.framing.frame import Frame, Key, Place, Rule
from runner.prompts.framing.lark import GAP, either


class TaggedFrame(Frame):
    def __init__(self, format: Format, demand: Demand, markers: Mapping[str, int]) -> None:
        super().__init__(demand, markers)
        self._tags = REASONING_FORMATS[format.reasoning] if format.reasoning else None
        self._syntax = SYNTAXES[format.calls] if format.calls and demand.functions else None

    def rules(self) -> dict[Key, Rule]:
        demand, syntax = self.demand, self._syntax
        if demand.binds_answer:
            return self._answer_rules()
        if not (syntax and demand.holds_calls):
            return {}
        block = self._block(syntax)
        return {
            Place.CALL: Rule(block, syntax.single, syntax.proof),
            Place.RETRY: Rule(f"{GAP} {block}", last=True),
        }

    def closing(self, *, reasoning: bool, empty: bool) -> str:
        if not (reasoning and self._tags):
            return ""
        return f"{self._tags.label if empty else ''}\n{self._tags.close}"

    def reasoned(self, piece: bytes) -> bytes:
        return b""

    def call(self, header: Header | None, recent: bytes) -> tuple[Key, bytes]:
        assert self._syntax
        opener = self._syntax.section[0] if self._syntax.section else self._syntax.opener or "{"
        return Place.CALL, recent[max(0, recent.rfind(opener.encode())) :]

    def _answer_rules(self) -> dict[Key, Rule]:
        demand, syntax, tags = self.demand, self._syntax, self._tags
        options = []
        if demand.content is not None:
            # Without reasoning the parser trims nothing, so white space would reach the client.
            options.append(f"{GAP if tags else ''} {self.grammar.json(demand.content)}")
        if syntax:
            several = not (demand.single or syntax.single or syntax.listed or syntax.section)
            block = self._block(syntax)
            options.append(f"{GAP} ({block} {GAP})+" if several else f"{GAP} {block}")
        answer = Rule(self.grammar.rule(either(options)), last=True)
        rules: dict[Key, Rule] = dict.fromkeys((Place.ANSWER, Place.REASONED, Place.CLOSED), answer)
        if tags:
            opener = f"{GAP} {self.grammar.mark(tags.open)}"
            rules[Place.TURN] = Rule(either([opener, answer.body]), last=True)
        return rules

    def _block(self, syntax: CallSyntax) -> str:
        """One call, or all of a turn's calls where the syntax wraps them together."""
        grammar, single = self.grammar, self.demand.single
        functions = self.demand.functions.items()
        call = grammar.rule(either(syntax.body(grammar, name, f.schema) for name, f in functions))
        opener = grammar.mark(syntax.opener) if syntax.opener else ""
        if syntax.listed:
            more = "" if single else f"(/, ?/ {call})*"
            return grammar.rule(f'{opener} / ?\\[/ {call} {more} "]"')
        if syntax.section:
            begin, end = map(grammar.mark, syntax.section)
            return grammar.rule(f'{begin} ({opener} {call} "\\n"?){"" if single else "+"} {end}')
        return grammar.rule(f"{opener} {call}")
