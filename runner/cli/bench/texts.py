"""Prompts. A seed always gives the same ones, and two seeds share no long prefix."""

import ast
import inspect
from functools import cache
from importlib import import_module
from random import Random

# Each word is one token in the usual vocabularies, so lengths are known without a tokenizer.
_NOUNS = (
    "account address answer branch budget change client contract customer design document "
    "engine error file folder invoice issue letter list machine manager meeting message network "
    "office order package page payment plan policy price project record report request result "
    "review schedule server service system table task team test ticket version"
)
_VERBS = (
    "accept check close compare copy count describe explain find follow keep mark move open "
    "print read remove repair replace save send share sign sort update watch"
)
_ADJECTIVES = "current daily early empty final first large late local main new old short small"
_LINKS = "after against before beside for from inside near with without"
_PEOPLE = "baker sailor doctor painter farmer pilot teacher miner dancer judge tailor shepherd"
_PLACES = "desert harbour mountain forest city island valley castle market village glacier marsh"
_MODULES = ("calendar", "difflib", "ftplib", "gettext", "shutil", "smtplib", "tarfile", "textwrap")
_FUNCTION_CHARACTERS = range(600, 1000)


def instructions(random: Random, tokens: int) -> str:
    """Sentences that mean little and seldom repeat, of about this many tokens."""
    kinds = [words.split() for words in (_VERBS, _ADJECTIVES, _NOUNS, _LINKS, _NOUNS)]
    sentences = (
        "Always {} the {} {} {} the {}.".format(*map(random.choice, kinds))
        for _ in range(max(1, tokens // 9))
    )
    return " ".join(sentences)


def question(random: Random) -> str:
    verb, noun = random.choice(_VERBS.split()), random.choice(_NOUNS.split())
    return f"Explain in detail how you would {verb} the {noun}."


def story_request(random: Random) -> str:
    hero, rival = random.sample(_PEOPLE.split(), 2)
    place = random.choice(_PLACES.split())
    return f"A {hero} meets a {rival} in a {place}. Write a long story about them."


def code_request(random: Random) -> str:
    noun, verbs = random.choice(_NOUNS.split()), random.sample(_VERBS.split(), 3)
    methods = "{}, {} and {}".format(*verbs)
    return f"Write a Python class for a list of {noun}s, with methods {methods}. Only the code."


def edit_request(random: Random, number: int) -> tuple[str, str]:
    """A request to rename a real function, and its code. Each next `number` has another."""
    name, code = _functions()[number % len(_functions())]
    file = "_".join(random.sample(_NOUNS.split(), 2))
    task = f"Rename the function `{name}` to `{name}_v2`. Change nothing else, and write all of it."
    return f"This is {file}.py:\n\n```python\n{code}\n```\n\n{task}", code


@cache
def _functions() -> list[tuple[str, str]]:
    """From Python's own library: code that was not written to suit any drafter."""
    found = []
    for module in _MODULES:
        for node in ast.walk(ast.parse(inspect.getsource(import_module(module)))):
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("__"):
                node.body = node.body[1:] if ast.get_docstring(node) else node.body
                if len(code := ast.unparse(node)) in _FUNCTION_CHARACTERS:
                    found.append((node.name, code))
    Random(0).shuffle(found)
    return found
