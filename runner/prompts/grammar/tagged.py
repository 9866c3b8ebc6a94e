"""A turn in every family but Harmony: tagged reasoning, then an answer or call blocks."""

from parsers import CALL_FORMATS, REASONING_FORMATS, Header, ReasoningFormat
from parsers.syntax import CallSyntax, Slot, around, is_marker
from runner.errors import InvalidRequest
from runner.prompts.grammar.calls import all_calls, call_block
from runner.prompts.grammar.interface import Entry, Key, ReplyGrammar, Rule
from runner.prompts.grammar.lark import GAP, Gbnf, either, literal

_BARE_TRIGGER = len('{"name":"x')  # tells a call with no opener from a JSON answer
_LAZY_GAP = r"/[ \n]/{0,4}"  # unlike GAP, it leaves a grammar the white space that it begins with


class TaggedGrammar(ReplyGrammar):
    @property
    def _tags(self) -> ReasoningFormat | None:
        return REASONING_FORMATS.get(self.format.reasoning or "")

    @property
    def _syntax(self) -> CallSyntax | None:
        calls = self.format.calls
        return CALL_FORMATS[calls].syntax if calls and self.constraints.functions else None

    @property
    def _opener(self) -> str:
        """What a block begins with. A family that only parts its calls has it in the prompt."""
        format = CALL_FORMATS[self.format.calls or ""]
        own = format.syntax.openers if format.syntax else ()
        return (*own, *format.bare, *format.opens)[0]

    @property
    def _lead(self) -> str:
        """What may precede a call block."""
        names = {Slot.NAME: either(map(literal, self.constraints.functions))}
        return " ".join(self.lark.sequence(part.before_calls, names) for part in self.format.parts)

    def rules(self) -> dict[Key, Rule]:
        constraints, syntax = self.constraints, self._syntax
        if constraints.required and not syntax:
            message = 'This model\'s call format declares no syntax to force. Use "auto".'
            raise InvalidRequest(message, "tool_choice")
        if constraints.constrains_answer:
            return self._answer_rules()
        if not (syntax and constraints.constrains_calls):
            return {}
        lark, opener = self.lark, self._opener
        block = call_block(lark, syntax, constraints)
        # An opener that may be ordinary text is not enough to force a call.
        trigger = 0 if is_marker(opener) else _BARE_TRIGGER if opener == "{" else len(opener) + 2
        separator = literal(opener) if opener in (syntax.separator or ()) else ""
        return {
            Entry.CALL: Rule(f"{separator} {block}", syntax.single, trigger),
            Entry.RETRY: Rule(f"{GAP} {self._lead} {block}", last=True),
        }

    def closing(self, *, reasoning: bool, empty: bool) -> str:
        tags = self._tags
        return f"{tags.label if empty else ''}\n{tags.close}" if reasoning and tags else ""

    def call(self, header: Header | None, recent: bytes) -> tuple[Key, bytes]:
        return Entry.CALL, recent[max(0, recent.rfind(self._opener.encode())) :]

    def _answer_rules(self) -> dict[Key, Rule]:
        lark, constraints, tags = self.lark, self.constraints, self._tags
        options = []
        if constraints.content is not None:
            # Without reasoning the parser trims nothing, so white space would reach the client.
            leads = (around(part.answer, Slot.BODY)[0] for part in self.format.parts)
            lead = " ".join(lark.sequence(parts, {}) for parts in leads)
            gap = _LAZY_GAP if isinstance(constraints.content, Gbnf) else GAP
            options.append(f"{gap if tags else ''} {lead} {lark.content(constraints.content)}")
        if self._syntax:
            options.append(all_calls(lark, self._syntax, constraints, self._lead))
        answer = Rule(lark.rule(either(options)), last=True)
        rules: dict[Key, Rule] = dict.fromkeys((Entry.ANSWER, Entry.REASONED, Entry.CLOSED), answer)
        if tags:
            header = f"({lark.mark(tags.header)})?" if tags.header else ""
            opener = f"{GAP} {header} {either(map(lark.mark, tags.opens))}"
            rules[Entry.TURN] = Rule(either([opener, answer.body]), last=True)
        return rules
