"""The tasks, their tools and their right answers. All are model-written."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]
Call = tuple[str, Json]


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _tool(name: str, description: str, **properties: Json) -> Json:
    function = {"name": name, "description": description, "parameters": _object(**properties)}
    return {"type": "function", "function": function}


_TEXT, _INTEGER = {"type": "string"}, {"type": "integer"}
# One list for all tasks, so that its prefix is cached.
TOOLS = [
    _tool("get_weather", "The current weather in a city.", city=_TEXT),
    _tool("find_order", "A customer's order id.", customer=_TEXT),
    _tool("track_order", "The city that an order is in.", order_id=_INTEGER),
    _tool("set_timer", "Start a timer.", minutes=_INTEGER),
]
_ORDERS = {"mira": 4172, "tomas": 9035, "ines": 2681, "kofi": 7350}
_PLACES = {4172: "Porto", 9035: "Tallinn", 2681: "Quito", 7350: "Hanoi", 5518: "Perth"}
_DEGREES = {"porto": 17, "tallinn": 3, "quito": 14, "hanoi": 29, "perth": 33}


def run_tool(name: str, arguments: Json) -> str:
    value = next(iter(arguments.values()), "")
    key = str(value).casefold()
    found: Json | None = None
    if name == "get_weather" and key in _DEGREES:
        found = {"celsius": _DEGREES[key]}
    elif name == "find_order" and key in _ORDERS:
        found = {"order_id": _ORDERS[key]}
    elif name == "track_order" and key.isdigit() and int(key) in _PLACES:
        found = {"city": _PLACES[int(key)]}
    return json.dumps(found or {"error": "not found"})


@dataclass(frozen=True)
class Task:
    kind: str
    thinks: bool
    question: str
    calls: tuple[Call, ...] = ()
    answer: str = ""  # a pattern that the last message must hold; without one, calls end the task
    schema: Json | None = None
    value: Json | None = None  # what the reply must be, under `schema`

    def is_solved(self, calls: list[Call], content: str) -> bool:
        if "think>" in content or "tool_call>" in content:
            return False
        if self.schema:
            try:
                return _normal(json.loads(content)) == _normal(self.value)
            except ValueError:
                return False
        made, wanted = Counter(map(_normal, calls)), Counter(map(_normal, self.calls))
        # A loop may take a detour, as long as it makes each call that it needs.
        called = made >= wanted if self.kind == "loop" else made == wanted
        return called and re.search(self.answer, content, re.IGNORECASE) is not None


def _normal(value: object) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False).casefold()


def _weather(city: str) -> Call:
    return "get_weather", {"city": city}


def _find(customer: str) -> Call:
    return "find_order", {"customer": customer}


def _track(order: int) -> Call:
    return "track_order", {"order_id": order}


def _timer(minutes: int) -> Call:
    return "set_timer", {"minutes": minutes}


def _schema(thinks: bool, question: str, value: Json, **properties: Json) -> Task:
    schema = _object(**properties) | {"additionalProperties": False}
    return Task("schema", thinks, question, schema=schema, value=value)


_COUNTRY = {"type": "string", "description": "The country's name in English, and nothing else"}
_MOOD = {"enum": ["positive", "negative"]}
_NUMBERS = {"type": "array", "items": _INTEGER}
KINDS = ("one call", "parallel calls", "loop", "no call", "schema")
# fmt: off
TASKS = [
    Task("one call", False, "What is the weather in Oslo now?", (_weather("Oslo"),)),
    Task("one call", False, "Set a timer for a quarter of an hour.", (_timer(15),)),
    Task("one call", False, "Where is order 5518?", (_track(5518),)),
    Task("one call", False, "Is it raining in São Paulo?", (_weather("São Paulo"),)),
    Task("parallel calls", False, "Get the weather in Lima and in Cairo, both at once.",
         (_weather("Lima"), _weather("Cairo"))),
    Task("parallel calls", False, "Track orders 4172 and 9035, both at once.",
         (_track(4172), _track(9035))),
    Task("parallel calls", False, "Set a 10 minute timer and get the weather in Rome.",
         (_timer(10), _weather("Rome"))),
    Task("parallel calls", False, "Start three timers: 5, 20 and 45 minutes.",
         (_timer(5), _timer(20), _timer(45))),
    Task("loop", False, "Find the order of the customer Mira, then tell me which city it is in.",
         (_find("Mira"), _track(4172)), "Porto"),
    Task("loop", False, "Track order 5518, then tell me the temperature in that city.",
         (_track(5518), _weather("Perth")), r"\b33\b"),
    Task("loop", False, "Which city is the order of the customer Kofi in?",
         (_find("Kofi"), _track(7350)), "Hanoi"),
    Task("loop", False, "How warm is it in the city where the customer Ines's order is now?",
         (_find("Ines"), _track(2681), _weather("Quito")), r"\b14\b"),
    Task("no call", False, "What is the capital of Japan?", answer="Tokyo"),
    Task("no call", False, "How many minutes are there in two hours?", answer=r"\b120\b"),
    Task("no call", False, "What is the French word for rain?", answer="pluie"),
    Task("no call", False, "Put these in alphabetical order: pear, apple, fig.",
         answer=r"apple\W+(\d\W+)?fig\W+(\d\W+|and )?pear"),
    _schema(False, "Where is the Eiffel Tower?", {"country": "France"}, country=_COUNTRY),
    _schema(False, "Extract the person: Nadia is 41 years old.", {"name": "Nadia", "age": 41},
            name=_TEXT, age=_INTEGER),
    _schema(False, "Classify this review: The soup was cold and late.", {"mood": "negative"},
            mood=_MOOD),
    _schema(False, "Sort 8, 3 and 5, smallest first.", {"sorted": [3, 5, 8]}, sorted=_NUMBERS),
    Task("one call", True, "Set a timer for an hour and a half.", (_timer(90),)),
    Task("one call", True, "What is the weather in the capital of Kenya?", (_weather("Nairobi"),)),
    Task("parallel calls", True, "Get the weather in Bern and in Riga, both at once.",
         (_weather("Bern"), _weather("Riga"))),
    Task("parallel calls", True, "Track order 2681 and set a 30 minute timer.",
         (_track(2681), _timer(30))),
    Task("loop", True, "Find the order of the customer Tomas, then tell me which city it is in.",
         (_find("Tomas"), _track(9035)), "Tallinn"),
    Task("loop", True, "Track order 7350, then tell me the temperature in that city.",
         (_track(7350), _weather("Hanoi")), r"\b29\b"),
    Task("no call", True, "What is 12 times 12?", answer=r"\b144\b"),
    Task("no call", True, "Which planet is closest to the Sun?", answer="Mercury"),
    _schema(True, "Where is Machu Picchu?", {"country": "Peru"}, country=_COUNTRY),
    _schema(True, "How many eggs are in 3 boxes of 6?", {"eggs": 18}, eggs=_INTEGER),
]
# fmt: on
