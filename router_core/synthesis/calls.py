"""Generate user requests in many languages, each with the function call that answers it.

The paper lists none of its 15 intents and 42 languages, so these are ours.
"""

import json
import random
from datetime import date, timedelta
from typing import Any

from router_core.endpoint.requests import MISSING, Request, record
from router_core.synthesis.rows import Ask, GeneratedRows

_TRIES = 3
_TEXT = {"type": "string"}
_DAY = {"type": "string", "pattern": r"^[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])$"}
_TIME = {"type": "string", "pattern": r"^([01][0-9]|2[0-3]):[0-5][0-9]$"}


def _one_of(*values: str) -> dict[str, Any]:
    return {"type": "string", "enum": [*values]}


_MODE = _one_of("car", "transit", "bicycle", "foot")

# Maps a function's name to its description and the schema of its arguments.
INTENTS: dict[str, tuple[str, dict[str, Any]]] = {
    "weather_now": ("tells the current weather in a city", record(city=_TEXT)),
    "weather_forecast": ("forecasts a city's weather for a day", record(city=_TEXT, day=_DAY)),
    "weather_alerts": (
        "lists a city's weather warnings",
        record(city=_TEXT, hazard=_one_of("storm", "heat", "ice", "flood", "any")),
    ),
    "route_plan": ("plans a route between two cities", record(origin=_TEXT, destination=_TEXT, mode=_MODE)),
    "route_duration": (
        "tells how long a trip takes",
        record(origin=_TEXT, destination=_TEXT, departure=_TIME),
    ),
    "route_traffic": ("reports the traffic on the way to a city", record(destination=_TEXT)),
    "route_find_stop": (
        "finds a place to stop in a city",
        record(city=_TEXT, kind=_one_of("fuel", "charging", "parking", "food", "hotel")),
    ),
    "calendar_create": (
        "adds an appointment with someone",
        record(title=_TEXT, person=_TEXT, day=_DAY, time=_TIME),
    ),
    "calendar_list": ("lists a day's appointments", record(day=_DAY)),
    "calendar_move": ("moves the appointment with someone", record(person=_TEXT, day=_DAY, time=_TIME)),
    "calendar_cancel": ("cancels the appointment with someone", record(person=_TEXT, day=_DAY)),
    "media_search": (
        "searches a media database",
        record(query=_TEXT, kind=_one_of("song", "film", "series", "podcast", "book")),
    ),
    "media_play": ("plays a piece of music", record(title=_TEXT, artist=_TEXT)),
    "media_credits": ("tells who made or appears in a film or series", record(title=_TEXT)),
    "media_recommend": (
        "recommends something of a genre",
        record(genre=_TEXT, kind=_one_of("song", "film", "series", "podcast", "book")),
    ),
}

_LANGUAGES = """
    ar:Arabic bg:Bulgarian bn:Bengali ca:Catalan cs:Czech da:Danish de:German el:Greek en:English es:Spanish
    et:Estonian fa:Persian fi:Finnish fr:French he:Hebrew hi:Hindi hr:Croatian hu:Hungarian id:Indonesian
    it:Italian ja:Japanese ko:Korean lt:Lithuanian lv:Latvian ms:Malay nl:Dutch no:Norwegian pl:Polish
    pt:Portuguese ro:Romanian ru:Russian sk:Slovak sl:Slovenian sr:Serbian sv:Swedish sw:Swahili ta:Tamil
    th:Thai tr:Turkish uk:Ukrainian vi:Vietnamese zh:Chinese
"""
_CITIES = """
    Accra Adelaide Almaty Amman Antwerp Athens Auckland Bangkok Bergen Bilbao Bogotá Bologna Boston Brno
    Busan Cairo Calgary Casablanca Chengdu Chennai Chicago Cork Cusco Dakar Denver Dhaka Durban Gdańsk
    Geneva Glasgow Graz Guadalajara Haifa Hamburg Hanoi Havana Isfahan Istanbul Izmir Jaipur Jakarta Kaunas
    Kyoto Lagos Leipzig Lima Lisbon Ljubljana Lviv Lyon Malmö Manila Marseille Mombasa Montevideo Montreal
    Mumbai Munich Nairobi Naples Osaka Penang Perth Plovdiv Porto Quito Recife Riga Rotterdam Santiago
    Sapporo Seattle Seoul Seville Shanghai Shiraz Split Szeged Taipei Tampere Tartu Tbilisi Tunis Valencia
    Vienna Zagreb
"""
_NAMES = """
    Aarav Abena Agnieszka Ahmed Aino Akira Amara Ana Anders Arash Ayşe Bao Bogdan Camille Carlos Chiara
    Chloe Dalia Daniel Dmitri Eleni Emeka Emma Eszter Farah Fatima Femke Giulia Hana Hiroshi Ingrid Ivan
    Jamal Jiho João Jonas Juma Kavya Lars Layla Lena Liam Linh Lucía Marek Mateo Mehmet Mei Mikko Minji
    Nadia Nikos Noa Oksana Omar Priya Rafael Ravi Sakura Sanna Shirin Siti Sofia Somchai Tariq Thandi Wei
    Yara Yusuf Zofia
"""
LANGUAGES = [(code, name) for code, _, name in (entry.partition(":") for entry in _LANGUAGES.split())]
CITIES, NAMES = _CITIES.split(), _NAMES.split()
STYLES = (
    "a terse command",
    "a polite question",
    "casual speech",
    "two sentences that give a reason",
    "typed in a hurry",
)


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
