"""GBNF grammars mean what they do in llama.cpp."""

import itertools
import random
import re
from string import ascii_lowercase

import pytest

from runner.errors import InvalidRequest
from tests.support.generation import STOP, Served, allowed, fake_model, hub_model, play, start
from tests.support.models import SMOLLM
from tutti_proto import generation_pb2 as pb

SUMS = r"""
# White space may end a term, and a line break ends the sum.
root ::= (sum "=" ws term "\n")+
sum  ::= term ([-+] term)*
term ::= [a-z0-9]+ ws | "(" sum ")" ws
ws   ::= [ \t\n]*
"""


@pytest.fixture(scope="module")
def smollm():
    with Served("llamacpp", hub_model(SMOLLM, "llamacpp")) as served:
        yield served


def matches(grammar, text, *formats):
    model = fake_model(*formats)
    answer = play(model, text, opening="", grammar=grammar, max_tokens=len(text.encode()) + 2)
    return answer.seen["finish"] == "stop" and answer.said.removesuffix(STOP) == text


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (SUMS, "(a+1) = b\nc=2\n", "a+=1\n"),
        ("\ufeff" + SUMS.replace("\n", "\r\n"), "a=b\n", "a=b"),
        ('root ::= word "s"\nword ::= [a-z]+', "cats", "cat"),
        ('root ::= "a" x | "ab" "d" root?\nx ::= "bc"', "abdabc", "ab"),
        (r'root ::= "\x41\u00e9\U0001F600\t\"\\\[\]\-"', 'Aé😀\t"\\[]-', "A"),
        (r"root ::= [ぁ-ゟ\u00e0-\u00ff]+ [^\n\]]", "あéx", "あ]"),
        (r"root ::= [&&~~/+--]+ [a\-z] [a-]", "&~/,--", "&ba"),
        ("root ::= .{3}", "a\nb", "ab"),
        ('root ::= "a"{2} "b"{ 1, } "c"{0,2} "d"{0}', "aabbc", "aabccc"),
        ('root ::= ("a" | ) "#" "b"+? # a comment', "#", "aa#"),
        ('root ::=\n  "a" |\n  (\n "b"\n "c" # why\n )\n  | "d"', "bc", "b"),
        (
            'root ::= aB a-b 1st start\naB ::= "1"\na-b ::= "2"\n1st ::= "3"\nstart ::= ""',
            "123",
            "1",
        ),
        ('root ::= "(" root ")" | "x"', "((x))", "((x)"),
        ('root ::= "a\nb"', "a\nb", "ab"),
        ('root ::= ""', "", "a"),
        (r"root ::= [^\uD800-\uDFFF] [\x80-\UFFFFFFFF]", "a😀", "aa"),
        ('root ::= x+\nx ::= "a" | y | "(" root ")"\ny ::= [bc] | ("d")', "a(bd)", "a(e)"),
        ("root ::= " + '("a" | "b" ' * 60 + ")?" * 60, "b" * 59 + "a", "b" * 61),
        ('root ::= "!" root | ' + '("a" | "b" ' * 60 + ")?" * 60, "!bba", "!ab"),
    ],
    ids=lambda value: value[:30],
)
def test_the_syntax(grammar, good, bad):
    assert matches(grammar, good)
    assert not matches(grammar, bad)


def random_rule(rng, depth=3):
    """As GBNF, and as a regular expression."""
    if not depth:
        return rng.choice([('"a"', "a"), ('"ab"', "ab"), ("[ab]", "[ab]"), ('"b"', "b")])
    (a, x), (b, y) = random_rule(rng, depth - 1), random_rule(rng, rng.randrange(depth))
    between, count = rng.choice(["", "|"]), rng.choice(["", "", "*", "+", "?", "{1,2}"])
    return f"({a} {between} {b}){count}", f"({x}{between}{y}){count}"


@pytest.mark.parametrize("seed", range(12))
def test_random_grammars_match_what_their_expressions_do(seed):
    rule, expression = random_rule(random.Random(seed))
    recursion = ' | "!" root' * (seed % 2)
    for length in range(5):
        for text in map("".join, itertools.product("ab", repeat=length)):
            assert matches(f"root ::= {rule}{recursion}", text) == bool(
                re.fullmatch(expression, text)
            )


def test_tokens_are_named_by_their_text_or_their_ids():
    model = fake_model("think")
    opener, closer = (model.tokenizer.markers[tag] for tag in ("<think>", "</think>"))
    state = start(model, opening="", grammar=f'root ::= <think> !<[9-11,{closer}]>* </think> "x"')
    if not state.tokens[state.prompt_length :]:
        assert allowed(state.next.mask) == [opener]
        state.accept(opener)
    assert {8, 12, closer} <= set(allowed(state.next.mask))
    assert not {9, 10, 11} & set(allowed(state.next.mask))
    state.accept(70)
    state.accept(closer)
    assert model.decode(state.tokens).endswith(b"</think>x")


@pytest.mark.parametrize("rest", ['* </think> "x"', '* "x"', '{0,9} "x"', ' "x"'])
def test_any_token_but_one_is_never_a_stop_token(rest):
    model = fake_model("think")
    state = start(model, opening="", grammar=f"root ::= !</think>{rest}")
    assert model.tokenizer.markers["<think>"] in allowed(state.next.mask)
    assert not set(model.stop_tokens) & set(allowed(state.next.mask))


def test_text_may_follow_a_run_of_tokens():
    grammar = 'root ::= !</think>* "Answer: " [A-D]'
    assert matches(grammar, "An idea.\nAnswer: B", "think")
    assert not matches(grammar, "Answer: E", "think")
    grammar = 'root ::= <think> !</think>+ "\\n" </think> "x"'
    assert matches(grammar, "<think>a\nb\n</think>x", "think")
    assert not matches(grammar, "<think>a\nb</think>x", "think")


@pytest.mark.parametrize(
    "letters",
    [" | ".join(f'"{letter}"' for letter in ascii_lowercase), 'v | [b-df-hj-np-tv-z] | " "'],
    ids=["spelt", "classes"],
)
def test_a_choice_of_letters_works_on_a_real_vocabulary(smollm, letters):
    grammar = f'root ::= letter{{9,}} ("(" root ")")?\nletter ::= {letters}\nv ::= [aeiou]'
    request = pb.Request(raw=pb.RawPrompt(text="A word: "), grammar=grammar, max_tokens=8)
    assert re.fullmatch("[a-z ()]{8,}", smollm.ask(request).seen["content"])


@pytest.mark.parametrize("gap", ["", "\n\n"])
def test_a_grammar_keeps_its_first_space_after_reasoning(gap):
    said = f"<think>\nHm.\n</think>{gap} yes"
    answer = play(fake_model("think"), said, grammar='root ::= " yes" | " no"')
    assert answer.said.removesuffix(STOP) == said


@pytest.mark.parametrize(
    ("reasoning", "said"),
    [
        ("think", "<think>\nHm.\n</think>\n\nMaybe"),
        ("harmony", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"),
    ],
)
def test_reasoning_comes_first_and_is_free(reasoning, said):
    model = fake_model(reasoning, "harmony" if reasoning == "harmony" else None)
    said += "<|channel|>final<|message|>Maybe" * (reasoning == "harmony")
    seen = play(model, said, grammar='root ::= "yes" | "no"').seen
    assert (seen["reasoning"], seen["finish"]) == ("Hm.", "stop")
    assert seen["content"] in ("yes", "no")


def test_a_grammar_that_names_tokens_covers_the_reasoning_too():
    grammar = 'root ::= <think> "Hm" </think> "yes"'
    seen = play(fake_model("think"), "no", grammar=grammar, budget=0).seen
    assert (seen["reasoning"], seen["content"], seen["finish"]) == ("Hm", "yes", "stop")


def test_a_continued_message_is_not_part_of_the_grammar():
    fields = {"opening": "within-content", "prompt": "It is ", "grammar": 'root ::= "so"'}
    assert play(fake_model(), "not", **fields).content == "so"


DOUBLING = "".join(f"r{n} ::= r{n + 1} r{n + 1}\n" for n in range(30)) + 'r30 ::= "x"\n'


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ('start ::= "a"', "no rule `root`"),
        ("root ::= other", "no rule `other`"),
        ('root = "a"', "line 1, at 'root'"),
        ('root ::= x\nx ::= "a', "line 2, at '\"': `\"` is never closed"),
        ('root ::= ("a"\nx ::= "b"', "`(` is never closed"),
        ('root ::= "a")', "a rule"),
        ("root ::= * x", "nothing comes before"),
        (r"root ::= [\d]", r"`\d` is no escape"),
        (r'root ::= "\ud800"', "no character"),
        ('root ::= "a"{3,2}', "least count"),
        ("root ::= <nothing>", "markers"),
        ("root ::= <[999999]>", "ids"),
        (r"root ::= [\uD800-\uDFFF]", "no character"),
        ('root ::= "a" root', "never end"),
        (f'root ::= "a" | "b" r0\n{DOUBLING}', "more than 65536"),
        ('root ::= (("a"{9000}){9000})?', "more than 65536"),
        ("root ::= " + "(" * 9000 + ")" * 9000, "too deeply"),
        ("#" * 300_000, "too large"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_grammar_is_refused_with_its_cause(grammar, words):
    with pytest.raises(InvalidRequest, match=re.escape(words)) as refusal:
        start(fake_model(), grammar=grammar)
    assert refusal.value.field == "grammar"


def test_a_schema_beside_it_is_refused():
    with pytest.raises(InvalidRequest, match="not both"):
        start(fake_model(), grammar='root ::= "a"', schema={})
