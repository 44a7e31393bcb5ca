import base64
import io
import json
import re
from collections import Counter

import pytest
import vl_convert
from PIL import Image
from stub import Raw, a_call, endpoint

from router_core import InputError, read_samples
from router_core.synthesis.calls import CITIES, INTENTS, LANGUAGES, _task
from router_core.synthesis.documents import Section, sections

PROSE = "Hold the button for three seconds to pair the charger, and wait until its light turns green."


@pytest.fixture
def synthesize(cli, tmp_path):
    def run(url, *arguments):
        out = tmp_path / "out.jsonl"
        flags = [
            "--out",
            out,
            "--url",
            url,
            "--model=stub",
            "--workspace",
            tmp_path / "w",
            "--set=endpoint.retries=0",
        ]
        printed = cli("synthesize", *arguments, *flags)
        return read_samples(out), {
            name: int(count) for name, count in re.findall(r"│ (\w+) +│ (\d+)", printed)
        }

    return run


def test_every_intent_meets_every_language():
    assert (len(INTENTS), len(dict(LANGUAGES))) == (15, 42)
    assert len({_task(slot) for slot in range(630)}) == 630


def test_calls_are_seeded_checked_and_free_of_duplicates(synthesize):
    def flawed(request):
        call, first_try = a_call(request), len(seen) <= 45
        if first_try and "calendar_list" in request.prompt:
            call["arguments"]["day"] = "tomorrow"
        if first_try and "weather_now" in request.prompt:
            call["request"] = "SAME  thing" if "Arabic" in request.prompt else "same thing"
        return call

    with endpoint(flawed) as (url, seen):
        samples, counts = synthesize(url, "calls", "--set=rows=45")
        assert counts == {"kept": 45, "malformed": 3, "duplicate": 2}
        assert synthesize(url, "calls", "--set=rows=45") == (samples, counts)
        assert len(seen) == 50
    assert Counter(json.loads(sample.answer)["name"] for sample in samples) == dict.fromkeys(INTENTS, 3)
    assert len({sample.language for sample in samples}) == 42
    assert {(sample.format, sample.metadata["written_by"]) for sample in samples} == {("call", "stub")}
    assert not any("tomorrow" in sample.answer for sample in samples)
    assert len({city for city in CITIES for request in seen if city in request.prompt}) > 40


def test_a_rerun_pays_only_for_what_is_missing_and_spares_an_edited_file(synthesize, tmp_path):
    with endpoint(lambda r: Raw(503) if "media_play" in r.prompt else a_call(r)) as (url, _):
        assert synthesize(url, "calls", "--set=rows=15")[1] == {"kept": 14, "unanswered": 1}
    with endpoint(a_call) as (url, seen):
        assert synthesize(url, "calls", "--set=rows=15")[1] == {"kept": 15}
        assert len(seen) == 1
        (tmp_path / "out.jsonl").write_text("mine")
        with pytest.raises(InputError, match="was not written by this workspace"):
            synthesize(url, "calls", "--set=rows=16")
    assert (len(seen), (tmp_path / "out.jsonl").read_text()) == (1, "mine")


def test_a_file_that_appears_during_the_requests_is_spared(synthesize, tmp_path):
    def meanwhile(request):
        (tmp_path / "out.jsonl").write_text("mine")
        return a_call(request)

    with (
        endpoint(meanwhile) as (url, _),
        pytest.raises(InputError, match="was not written by this workspace"),
    ):
        synthesize(url, "calls", "--set=rows=1")
    assert (tmp_path / "out.jsonl").read_text() == "mine"


def test_markdown_becomes_sections_of_prose():
    text = (
        '---\ntitle: "Car"\n---\n\nimport { Tabs } from "x";\n\nIntro\n\n# Tyres {#t}\n\n## Pressure\n\n'
        "Keep a < b for <VIN>. ![gauge](g.png)\n\n"
        '<Shot\n  name="a"\n/>\n\n```sh\n# no heading\n```\n\nLights\n======\n\nOn.\n'
    )
    assert list(sections(text.replace("\n", "\r\n"), "file")) == [
        Section("Car", "Intro"),
        Section("Car > Tyres > Pressure", "Keep a < b for <VIN>.\n\n```sh\n# no heading\n```"),
        Section("Car > Lights", "On."),
    ]
    code = (
        'Set `<port value="80"/>`.\n\n1. Add:\n   ```xml\n   <a b="c"></a>\n   ```\n\nOr:\n\n    <d e="f"/>'
    )
    assert list(sections(code, "code")) == [Section("code", code)]
    parts = list(sections("\n\n".join([PROSE] * 100), "long"))
    assert max(len(part.text) for part in parts) <= 4000
    assert sum(part.text.count(PROSE) for part in parts) == 100


def pairs(request):
    if "markdown" in request.fields:
        return {"markdown": f"# Pairing\n\n{PROSE}"}
    pair = {
        "question": f"About {request.data['heading']}, {len(request.data['text'])}?",
        "answer": request.data["text"],
    }
    return {"pairs": [pair, pair, {"question": " ", "answer": "a"}]}


def test_a_real_manual_becomes_pairs(synthesize, real_data):
    with endpoint(pairs) as (url, seen):
        samples, counts = synthesize(url, "manual", real_data / "sources/manual")
    assert counts["kept"] == counts["duplicate"] == counts["empty"] == len(seen) > 80
    assert len({sample.metadata["file"] for sample in samples}) == 13
    assert not any(
        re.search(r"<Screenshot|<img|^import |sidebar:", sample.answer, re.M) for sample in samples
    )


@pytest.mark.parametrize(("way", "section"), [("text", "car > page 1"), ("vision", "car > Pairing")])
def test_a_pdf_is_read_by_its_text_or_by_its_picture(synthesize, tmp_path, way, section):
    line = f'<text y="50" font-family="Liberation Sans">{PROSE}</text>'
    page = f'<svg xmlns="http://www.w3.org/2000/svg" width="800" height="200">{line}</svg>'
    (tmp_path / "car.pdf").write_bytes(vl_convert.svg_to_pdf(page))
    with endpoint(pairs) as (url, seen):
        (sample,), _ = synthesize(url, "manual", tmp_path / "car.pdf", f"--set=pdf={way}")
    assert (sample.answer, sample.metadata["section"]) == (PROSE, section)
    if way == "vision":
        picture = Image.open(
            io.BytesIO(base64.b64decode(seen[0].prompt[0]["image_url"]["url"].split(",")[1]))
        )
        assert (picture.width, picture.convert("L").getextrema()) == (1600, (0, 255))


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.pdf", "cannot be read as a PDF"), ("a.md", "not UTF-8"), ("a.doc", "must end in")],
)
def test_a_bad_manual_is_refused_before_any_request(synthesize, tmp_path, name, message):
    (tmp_path / name).write_bytes(b"\xff\xfe")
    with endpoint(pairs) as (url, seen), pytest.raises(InputError, match=message):
        synthesize(url, "manual", tmp_path / name)
    assert not seen and not (tmp_path / "w").exists()
