"""The 15 intents, 42 languages and prompt details for synthetic calls. The paper lists none of them."""

from typing import Any

from router_core.endpoint.requests import record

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
