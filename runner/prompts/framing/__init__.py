# type: ignore
"""The former names of `runner.prompts.grammar`."""

import sys

from runner.prompts import grammar
from runner.prompts.grammar import interface, lark, strings

able_to_call, frame_for = grammar.with_call_format, grammar.reply_grammar
names = type(sys)("names")
vars(names).update(vars(interface), Demand=grammar.Constraints, Frame=grammar.ReplyGrammar)
names.Place = grammar.Entry
names.Function = lambda parameters, held: grammar.Function(parameters, held)
for name, module in {"lark": lark, "strings": strings, "frame": names, "demand": names}.items():
    sys.modules[f"{__name__}.{name}"] = module
for kind, old, new in (
    (grammar.Constraints, "binds_answer", "constrains_answer"),
    (grammar.Constraints, "holds_calls", "constrains_calls"),
    (grammar.Function, "held", "constrained"),
    (grammar.Rule, "proof", "trigger"),
    (grammar.ReplyGrammar, "demand", "constraints"),
    (grammar.ReplyGrammar, "grammar", "lark"),
):
    setattr(kind, old, property(lambda self, new=new: getattr(self, new)))
