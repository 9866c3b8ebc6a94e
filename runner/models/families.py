"""What holds for every model of a family, by the name of its format, written as a card is."""

from runner.models.card import BUILTIN_TOOLS, Card, Reasoning, Runtime, Tooling

FAMILIES = {
    "harmony": Card(
        reasoning=Reasoning(
            toggleable=False, efforts=("low", "medium", "high"), default_effort="medium"
        ),
        tooling=Tooling(builtin_tools=BUILTIN_TOOLS),
        runtime=Runtime(renderer="harmony"),
    ),
}
