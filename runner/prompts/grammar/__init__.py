"""What each family's reasoning, answer and calls look like as llguidance grammars."""

from collections.abc import Mapping

from parsers import Format
from runner.prompts.grammar.harmony import HarmonyGrammar
from runner.prompts.grammar.interface import Constraints, Entry, Function, Key, ReplyGrammar, Rule
from runner.prompts.grammar.tagged import TaggedGrammar

__all__ = ["Constraints", "Entry", "Function", "Key", "ReplyGrammar", "Rule"]


def reply_grammar(
    format: Format, constraints: Constraints, markers: Mapping[str, int]
) -> ReplyGrammar:
    kind = HarmonyGrammar if "harmony" in (format.reasoning, format.calls) else TaggedGrammar
    return kind(format, constraints, markers)


def with_call_format(format: Format) -> Format:
    """For a forced call, a model with no call format of its own is given the commonest."""
    return format if format.calls else Format(format.reasoning, "hermes")
