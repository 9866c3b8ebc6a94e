"""A turn in every family but Harmony: tagged reasoning, then an answer or call blocks."""

from parsers import CALL_FORMATS, REASONING_FORMATS, Header, ReasoningFormat
from parsers.syntax import CallSyntax
from runner.errors import InvalidRequest
from runner.prompts.grammar.calls import all_calls, call_block
from runner.prompts.grammar.interface import Entry, Key, ReplyGrammar, Rule
from runner.prompts.grammar.lark import GAP, either

_BARE_TRIGGER = len('{"name":"x')  # tells a call with no opener from a JSON answer


class TaggedGrammar(ReplyGrammar):
    @property
    def _tags(self) -> ReasoningFormat | None:
        return REASONING_FORMATS.get(self.format.reasoning or "")

    @property
    def _syntax(self) -> CallSyntax | None:
        calls = self.format.calls
        return CALL_FORMATS[calls].syntax if calls and self.constraints.functions else None

    def rules(self) -> dict[Key, Rule]:
        constraints, syntax = self.constraints, self._syntax
        if constraints.required and not syntax:
            message = 'This model\'s call format declares no syntax to force. Use "auto".'
            raise InvalidRequest(message, "tool_choice")
        if constraints.constrains_answer:
            return self._answer_rules()
        if not (syntax and constraints.constrains_calls):
            return {}
        block = call_block(self.lark, syntax, constraints)
        return {
            Entry.CALL: Rule(block, syntax.single, 0 if syntax.openers else _BARE_TRIGGER),
            Entry.RETRY: Rule(f"{GAP} {block}", last=True),
        }

    def closing(self, *, reasoning: bool, empty: bool) -> str:
        tags = self._tags
        return f"{tags.label if empty else ''}\n{tags.close}" if reasoning and tags else ""

    def call(self, header: Header | None, recent: bytes) -> tuple[Key, bytes]:
        opener = (*(self._syntax.openers if self._syntax else ()), "{")[0]
        return Entry.CALL, recent[max(0, recent.rfind(opener.encode())) :]

    def _answer_rules(self) -> dict[Key, Rule]:
        lark, constraints, tags = self.lark, self.constraints, self._tags
        options = []
        if constraints.content is not None:
            # Without reasoning the parser trims nothing, so white space would reach the client.
            options.append(f"{GAP if tags else ''} {lark.json(constraints.content)}")
        if self._syntax:
            options.append(all_calls(lark, self._syntax, constraints))
        answer = Rule(lark.rule(either(options)), last=True)
        rules: dict[Key, Rule] = dict.fromkeys((Entry.ANSWER, Entry.REASONED, Entry.CLOSED), answer)
        if tags:
            rules[Entry.TURN] = Rule(either([f"{GAP} {lark.mark(tags.open)}", answer.body]), True)
        return rules
