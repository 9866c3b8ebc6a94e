"""Replies of 20,000 tokens, in the shapes that are hardest on a page. Each word is unique."""

import itertools

LENGTH = 20_000
_SENTENCE = [" w{}"] * 14 + [" **bold**", "."]
_CODE_LINE = ["w{}", " =", " call", "(", '"text"', ",", " 42", ")", "  # note", "\n"]
_ROW = ["|", " w{}", " |", " `code`", " |", " 3.5", " |\n"]
_ITEM = ["-", *_SENTENCE, "\n"]

# Each one's opening, and what repeats after it.
SHAPES = {
    "article": (
        [],
        [
            *("##", " w{}", "\n\n", *_SENTENCE * 4, "\n\n", *_ITEM * 3, "\n"),
            *("```python\n", *_CODE_LINE * 5, "```\n\n", "|a|b|c|\n|-|-|-|\n", *_ROW * 3, "\n"),
        ],
    ),
    "one code block": (["```python\n"], _CODE_LINE),
    "one paragraph": ([], _SENTENCE),
}


def tokens_of(shape):
    opening, repeated = SHAPES[shape]
    tokens = itertools.islice(itertools.chain(opening, itertools.cycle(repeated)), LENGTH)
    return [token.format(number) for number, token in enumerate(tokens)]
