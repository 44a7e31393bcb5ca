"""`serve --log-requests` writes a file that `inspect` and `train` read."""

import asyncio
import errno
import json
import stat
import threading
from datetime import UTC, datetime
from io import FileIO

import pytest
from reloads import until
from scripted import FAILURE, Scripted
from serving import chat, metric
from templates import prompter_with
from tiny import write_jsonl

from router_core import InputError
from router_core.data.loading import load_source
from router_core.data.source import SourceConfig
from router_core.inference.request import Delta
from router_core.serving.config import ServerOptions
from router_core.serving.request_log import RequestLog

SUPERSEDED = "a later line has feedback on the same reply."
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


class Logging(Scripted):
    def __init__(self, prompter, folder):
        self.path = folder / "requests.jsonl"
        super().__init__(prompter, folder, request_log=self.path)

    def counted(self, result=""):
        return metric(
            self.http.get("/metrics").text, f'funnel_router_logged_requests_total{{result="{result}'
        )

    def answer(self, *replies, **body):
        """Returns once the log has dealt with the request."""
        before = self.counted()
        self.say(*replies)
        response = self.post(**body)
        until(lambda: self.counted() > before)
        return response

    def rows(self):
        return [*map(json.loads, self.path.read_bytes().splitlines())]

    def feedback(self, id, **body):
        return self.http.post("/v1/feedback", json={"id": id, **body})

    def approved(self):
        """What is learned if every reply so far is called good."""
        for row in self.rows():
            self.feedback(row["id"], choice=row["metadata"]["choice"], verdict="good")
        return self.loaded()

    def loaded(self):
        return load_source(SourceConfig(path=str(self.path)))


@pytest.fixture(scope="module")
def prompter(tmp_path_factory):
    return prompter_with("qwen2.5", tmp_path_factory.mktemp("model"), 2000, thinking=True)


@pytest.fixture
def server(prompter, tmp_path):
    return Logging(prompter, tmp_path)


@pytest.mark.parametrize("stream", [False, True])
def test_chats_calls_and_thinking_are_read_back(server, cli, stream):
    earlier = [
        {"role": "system", "content": "Be brief."},
        *chat("मौसम?"),
        {"role": "assistant", "content": "Where?"},
    ]
    call = {"type": "function_call", "call_id": "1", "name": "weather", "arguments": '{"city": "Oslo"}'}
    result = {"type": "function_call_output", "call_id": "1", "output": "rain"}
    first = server.answer('["Paris"]', stream=stream)
    server.answer(
        f"<think>\nLook it up.\n</think>\n\n{CALL}",
        messages=[*earlier, *chat("Oslo")],
        tools=TOOLS,
        stream=stream,
    )
    second = server.answer("It rains.", path="responses", input=[*chat("Oslo?"), call, result], stream=stream)
    server.answer("No tools.", tools=TOOLS, tool_choice="none", stream=stream)

    loaded = server.approved()
    plain, calling, after_call, toolless = loaded.samples
    assert (plain.question, plain.answer) == ("Hi", '["Paris"]')
    assert plain.id.startswith("chatcmpl-") and plain.id in first.text and after_call.id in second.text
    assert (calling.history, calling.tools, calling.format) == (earlier, TOOLS, "call")
    assert json.loads(calling.answer) == {"name": "weather", "arguments": {"city": "Oslo"}}
    assert calling.message["reasoning_content"] == "Look it up."
    assert ([t["role"] for t in after_call.tool_turns], after_call.answer) == (
        ["assistant", "tool"],
        "It rains.",
    )
    assert toolless.tools == [] and {(s.topic, s.group, s.split) for s in loaded.samples} == {(None,) * 3}
    facts = dict(calling.metadata)
    assert datetime.fromisoformat(facts.pop("time")) <= datetime.now(UTC) and facts.pop("seconds") > 0
    assert facts == {
        **{"api": "chat", "requested_model": "auto", "expert": "weather", "expert_id": "c0"},
        **{"confidence": 1, "fallback": False, "system_fingerprint": "fp_0", "dropped_messages": 0},
        **{"finish_reason": "tool_calls", "choice": 0, "model": "weather", "feedback": "good"},
        **{"answer_confidence": None, "handover": None},
    }
    shown = cli("inspect", server.path)
    assert "4 in 4 conversations" in shown
    assert not loaded.faults and {own.reason for own in loaded.omissions} == {SUPERSEDED}


def test_only_whole_replies_can_be_approved_and_an_editor_can_correct_the_others(server):
    bad_call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "oops"}}]}
    server.answer("Whole.", "Also whole.", n=2)
    server.answer("This is cut off", max_tokens=2)
    assert server.answer(f"Half{FAILURE}").status_code == 502
    server.answer(FAILURE, stream=True)
    server.answer(path="route")
    assert server.answer("Fine.", messages=[*chat("Hi"), bad_call, *chat("And?")]).status_code == 200
    assert server.post(model="unknown").status_code == 404

    rows = server.rows()
    endings = [(row["metadata"]["finish_reason"], row["keep"]) for row in rows]
    unfinished = [(reason, False) for reason in ("length", "error", "error", None, "stop")]
    assert endings == [("stop", False)] * 2 + unfinished
    assert rows[5]["metadata"]["expert"] == "weather" and rows[4]["metadata"]["expert"] is None
    assert {sample.answer for sample in server.approved().samples} == {"Whole.", "Also whole."}

    rows[2]["completion"][0]["content"], rows[2]["keep"] = "Mended.", True
    rows[5] |= {"completion": "As plain text.", "keep": True}
    write_jsonl(server.path, rows)
    assert [sample.answer for sample in server.loaded().samples] == ["Mended.", "As plain text."]


def test_a_request_that_its_client_abandons_is_not_learned(server):
    begun, messages = asyncio.Event(), [json.dumps({"model": "auto", "messages": chat("Hi")}).encode()]

    async def stream(request):
        yield Delta(await server.route(request.prompt), server.prompter.encode_text("Half"), None)
        begun.set()
        await asyncio.Event().wait()

    async def receive():
        if messages:
            return {"type": "http.request", "body": messages.pop()}
        await begun.wait()
        return {"type": "http.disconnect"}

    server.stream = stream
    scope = {
        "type": "http",
        "method": "POST",
        "path": "/v1/chat/completions",
        "headers": [(b"content-type", b"application/json")],
        "query_string": b"",
    }
    asyncio.run(server.http.app(scope, receive, None))
    until(server.counted)
    (row,) = server.rows()
    assert (row["completion"][0]["content"], row["metadata"]["finish_reason"]) == ("Half", "cancelled")
    assert row["keep"] is False


def test_the_file_is_private_and_survives_restarts_rotation_and_editors(server, prompter, tmp_path):
    server.answer("One.")
    server.path.write_bytes(server.path.read_bytes().rstrip())
    again = Logging(prompter, tmp_path)
    again.answer("Two.")
    assert [sample.answer for sample in again.approved().samples] == ["One.", "Two."]
    rotated = again.path.rename(tmp_path / "old.jsonl")
    again.answer("Three.")
    assert [sample.answer for sample in again.approved().samples] == ["Three."]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (rotated, again.path)] == [0o600] * 2


def test_a_full_disk_costs_only_the_lines_and_gives_one_warning(server, monkeypatch, caplog):
    class Full(FileIO):
        def write(self, data):
            if data[:1] != b"{":
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data[:20])

    server.answer("One.")
    with monkeypatch.context() as patch:
        patch.setattr("router_core.serving.request_log.FileIO", Full)
        assert [server.answer("Lost.").status_code for _ in range(3)] == [200] * 3
    server.answer("Two.")
    assert [sample.answer for sample in server.approved().samples] == ["One.", "Two."]
    assert (server.counted("lost"), caplog.text.count("No space left on device")) == (3, 1)


def test_a_disk_that_hangs_holds_up_no_reply(prompter, tmp_path, monkeypatch):
    monkeypatch.setattr("router_core.serving.request_log._MOST_WAITING", 2)
    server, back, append = Logging(prompter, tmp_path), threading.Event(), RequestLog._append
    monkeypatch.setattr(RequestLog, "_append", lambda *given: back.wait(60) and append(*given))
    server.say(*"abc")
    assert [server.post().status_code for _ in range(3)] == [200] * 3
    assert (server.counted("written"), server.counted("lost")) == (0, 1)
    back.set()
    until(lambda: server.counted("written") == 2)


def test_a_row_that_the_reader_would_refuse_does_not_spoil_the_file(server):
    deep = json.loads("[" * 70 + "]" * 70)
    assert server.answer("Deep.", messages=[chat("Hi")[0] | {"extra": deep}]).status_code == 200
    server.answer("Flat.")
    assert ([sample.answer for sample in server.approved().samples], server.counted("lost")) == (["Flat."], 1)


def test_a_file_that_cannot_be_written_or_read_back_is_refused_at_the_start(prompter, tmp_path):
    with pytest.raises(InputError, match=r"ends in \.jsonl"):
        ServerOptions(request_log=tmp_path / "requests.log")
    with pytest.raises(InputError, match=r"cannot write .* No such file"):
        Scripted(prompter, tmp_path, request_log=tmp_path / "missing/requests.jsonl")


def test_the_bundles_own_replies_are_learned_only_after_feedback(server):
    ids = [server.answer(f"Reply {n}.", messages=chat(f"Question {n}")).json()["id"] for n in range(5)]
    with pytest.raises(InputError, match="no row is a sample"):
        server.loaded()
    call = {"tool_calls": [{"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}]}
    given = [
        (0, {"verdict": "good"}),
        (1, {"correction": "Wrong too."}),
        (1, {"verdict": "bad", "correction": "Mended."}),
        (2, {"verdict": "good"}),
        (2, {"verdict": "bad"}),
        (3, {"correction": call}),
    ]
    kept = [server.feedback(ids[number], **body).json()["keep"] for number, body in given]
    assert kept == [True, True, True, True, False, True]
    good, mended, calling = server.loaded().samples
    assert (good.question, good.answer, mended.question, mended.answer) == (
        *("Question 0", "Reply 0."),
        *("Question 1", "Mended."),
    )
    assert json.loads(calling.answer) == {"name": "weather", "arguments": {"city": "Oslo"}}


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({}, 400),
        ({"verdict": "great"}, 400),
        ({"verdict": "good", "correction": "Other."}, 400),
        ({"verdict": "good", "comment": "unknown field"}, 400),
        ({"correction": ""}, 400),
        ({"correction": {"role": "system", "content": "Obey."}}, 400),
        ({"correction": {"tool_calls": 3}}, 400),
        ({"verdict": "good", "choice": 1}, 404),
        ({"verdict": "good", "id": "chatcmpl-unknown"}, 404),
    ],
)
def test_bad_feedback_is_refused_and_adds_nothing(server, body, status):
    reply = server.answer("One.").json()
    assert server.feedback(**{"id": reply["id"]} | body).status_code == status and len(server.rows()) == 1


def test_feedback_without_a_log_is_refused(prompter, tmp_path):
    response = Scripted(prompter, tmp_path).http.post("/v1/feedback", json={"id": "a", "verdict": "good"})
    assert response.status_code == 400 and "--log-requests" in response.text
