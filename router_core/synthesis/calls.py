"""Generate user requests in many languages, each with the function call that answers it."""

import json
import random
from datetime import date, timedelta

from router_core.endpoint.requests import MISSING, Request, record
from router_core.synthesis.intents import CITIES, INTENTS, LANGUAGES, NAMES, STYLES
from router_core.synthesis.rows import Ask, GeneratedRows

_TRIES = 3


def write_calls(ask: Ask, generated: GeneratedRows, rows: int, seed: int) -> None:
    """Generate `rows` calls. A rejected row is retried with a new seed, to keep the data balanced.

    Each row has a slot number, which fixes its intent and its language.
    """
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
            # A request without a reply is left for the next run, which repeats it. A replacement requested
            # now would be paid for and then go unused.
            if len(generated.rows) == before and outcome.failure not in MISSING:
                open_slots.append(slot)


def _task(slot: int) -> tuple[str, tuple[str, str]]:
    """A slot's intent and language.

    The first 15 slots cover all intents, the first 42 all languages, and the first 630 all combinations.
    """
    # 15 and 42 share the factor 3, so pairs would repeat after 210 slots. Each round shifts the intents.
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
