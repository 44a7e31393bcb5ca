"""Requests in many languages, each with the function call that answers it."""

import json
import random
from datetime import date, timedelta

from router_core.endpoint.requests import MISSING, Request, record
from router_core.synthesis.intents import CITIES, INTENTS, LANGUAGES, NAMES, STYLES
from router_core.synthesis.rows import Ask, GeneratedRows

_TRIES = 3


def write_calls(ask: Ask, generated: GeneratedRows, rows: int, seed: int) -> None:
    """A rejected row is tried again with other seeds, so that intents and languages stay balanced."""
    open_slots = list(range(rows))
    for attempt in range(_TRIES):
        if not open_slots:
            break
        slots, open_slots = open_slots, []
        for slot, outcome in zip(slots, ask([_request(slot, attempt, seed) for slot in slots]), strict=True):
            (intent, (language, _)), before = _task(slot), len(generated.rows)
            if generated.accepts(outcome):
                call = json.dumps(
                    {"name": intent, "arguments": outcome.value["arguments"]}, ensure_ascii=False
                )
                generated.add(
                    outcome.value["request"], call, {"intent": intent}, language=language, format="call"
                )
            # A missing reply is left to the next run. A stand-in for it would then be paid for in vain.
            if len(generated.rows) == before and outcome.failure not in MISSING:
                open_slots.append(slot)


def _task(slot: int) -> tuple[str, tuple[str, str]]:
    """The first 15 slots cover the intents, the first 42 the languages, and 630 every pair of them."""
    # The counts share the factor 3, so each round of 210 shifts the one against the other.
    return list(INTENTS)[(slot + slot // 210) % len(INTENTS)], LANGUAGES[slot % len(LANGUAGES)]


def _request(slot: int, attempt: int, seed: int) -> Request:
    intent, (_, language) = _task(slot)
    purpose, arguments = INTENTS[intent]
    draw = random.Random(f"{seed} {slot} {attempt}")
    day = date(2026, 1, 1) + timedelta(draw.randrange(365))
    lines = [
        f"Write one request, in {language}, that a user might put to an assistant. Style: "
        f"{draw.choice(STYLES)}.",
        f"It must be answered by the function {intent}, which {purpose}. Its arguments:",
        json.dumps(arguments["properties"]),
        f"Where the function needs them, use the cities {' and '.join(draw.sample(CITIES, 2))}, the person "
        f"{draw.choice(NAMES)}, the day {day} and the time "
        f"{draw.randrange(6, 23):02}:{15 * draw.randrange(4):02}. "
        f"Where it needs a title or a search, pick a real one from the {draw.randrange(196, 203)}0s.",
        "The request must state every argument, in the words that a native speaker would use.",
        'Reply in JSON: "request", and then its "arguments".',
    ]
    schema = record(request={"type": "string"}, arguments=arguments)
    return Request("\n".join(lines), schema, temperature=1.0, seed=draw.randrange(2**31))
