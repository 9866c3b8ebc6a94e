"""Reads what stands around a call's body, by the declared parts of its syntax."""

from collections.abc import Iterable

from parsers.blocks import Block
from parsers.cursor import SPACES, Reads
from parsers.syntax import (
    BareKeys,
    CallSyntax,
    Maybe,
    Part,
    Parts,
    Slot,
    Tags,
    around,
    is_marker,
    markers_in,
)

_ENDS_NAME = SPACES | set('<>{}[]()"`')


def significant(parts: Parts) -> list[Part]:
    """The parts that reading looks for: white space is passed wherever it stands."""
    kept: list[Part] = []
    for part in parts:
        if isinstance(part, Maybe):
            part = Maybe(*significant(part))
        elif isinstance(part, str) and not is_marker(part):
            part = part.strip()
        if part and part is not Slot.SPACE:
            kept.append(part)
    return kept


def take_marker(block: Block, part: str) -> Reads[bool]:
    """Pass a part that is not a block's last, and its double if it was written twice."""
    if not (yield from block.take(part)):
        return False
    if is_marker(part) and (yield from block.take(part)):
        block.repairs += 1
    return True


def take_all(block: Block, parts: Iterable[Part]) -> Reads[None]:
    """Pass those of the parts that are there. A missing marker counts as a repair."""
    for part in parts:
        if isinstance(part, Maybe):
            yield from take_all(block, part)
        elif isinstance(part, str) and not (yield from block.take(part)):
            block.repairs += is_marker(part)


class HeadReader:
    def __init__(self, syntax: CallSyntax) -> None:
        self._parts = significant(around(syntax.call, Slot.BODY)[0])
        self.ends_in_marker = any(map(is_marker, self._parts[-1:]))
        self._after_key = None
        self._proofs: tuple[str, ...] = ()  # after a name, what shows that it began a call
        if isinstance(syntax.body, BareKeys):
            self._proofs = ("{",)
        elif isinstance(syntax.body, Tags):
            self._proofs = (*markers_in(syntax.body.head), *syntax.closers)
            after_key = around(syntax.body.pair, Slot.KEY)[1][0]
            self._after_key = after_key if is_marker(after_key) else None

    def read(self, block: Block) -> Reads[str | None]:
        """The call's name, "" if the body holds it, or None if no call begins here."""
        return (yield from self._read(block, self._parts, ""))

    def read_unopened(self, block: Block) -> Reads[str | None]:
        """The name of an offered tool, if its call lacks the first marker and nothing else."""
        if not self._proofs:
            return None
        before, after = around(tuple(self._parts[1:]), Slot.NAME)
        heads = ["".join(map(str, before)) + name for name in block.tools]
        # Most answers are told from a call here, by their first letters.
        if not (yield from block.look(block.take_any(heads, spaced=True))):
            return None
        block.repairs += 1
        name = yield from self._read(block, [*before, Slot.NAME, *after], "")
        return name if (yield from block.look(block.skip_space())) in self._proofs else None

    def _read(self, block: Block, parts: list[Part], name: str) -> Reads[str | None]:
        for place, part in enumerate(parts):
            if isinstance(part, Maybe):
                if (yield from block.take(str(part[0]))):
                    yield from self._read(block, list(part[1:]), name)
            elif part is Slot.NAME:
                name = yield from self._name(block, parts[place + 1 :])
                if not name:
                    return None
            elif isinstance(part, Slot):
                yield from block.skip_space()
                yield from block.read_until(_ENDS_NAME)
            elif not (yield from take_marker(block, part)):
                # Text may be missing, and so may a marker between the name and the arguments.
                if is_marker(part) and not (name and (yield from block.skip_space()) == "{"):
                    return None
                block.repairs += 1
        return name

    def _name(self, block: Block, following: list[Part]) -> Reads[str]:
        quoted = (yield from block.skip_space()) == '"' and following[:1] == [">"]
        block.position += quoted
        start = block.position
        name = yield from block.read_until(_ENDS_NAME)
        if quoted:
            block.repairs += 1
            return name if (yield from block.take('"')) else ""
        if following[:2] == [":", Slot.INDEX] and name.rpartition(":")[2].isdigit():
            name = name.rpartition(":")[0]
        elif self._after_key and (yield from block.peek()) == self._after_key:
            # The marker between the name and the first key is missing.
            tools = [tool for tool in block.tools if name.startswith(tool)]
            tools = [tool for tool in tools if name[len(tool) :] in block.schema(tool).keys]
            name = tools[0] if len(tools) == 1 else ""
        block.position = start + len(name)
        return name
