"""What the Prefect UI is told about a run: its state, its log and its artifacts."""

import json
import shutil
import uuid
from dataclasses import dataclass

import httpx
import pytest
from made_up_runs import made_up_run, sample
from markdown_it import MarkdownIt
from prefect import get_client
from prefect.client.schemas.filters import ArtifactFilter, FlowRunFilter, LogFilter
from prefect.exceptions import ParameterTypeError
from prefect.logging.handlers import APILogHandler
from prefect.variables import Variable
from studies import shared_config, small_config

from flows.config import StudyConfig, TrainConfig
from flows.runtime import markdown
from flows.runtime.flow import managed_flow
from flows.runtime.report_links import VARIABLE, serving_reports
from flows.runtime.run import start_run
from flows.study import study
from flows.train import train
from router_core import InputError, Router
from router_core.errors import TasksFailed
from storage.report.recommendation import recommendation
from storage.report.verdict import verdict
from storage.warehouse import run_results
from storage.workspace import Workspace
from tasks.engine.config import ComputeConfig
from tasks.engine.step import Step

pytestmark = pytest.mark.real_run
MARKUP = [
    "<img src=x onerror=alert(1)> <b>bold</b> &amp; &#60;",
    "![x](//example.invalid/x.png) [link](/x) [ref]: /x",
    "**bold** _it_ a。_it_。b ~~gone~~ $x$",
    "one `a`b two `` three ```mermaid",
    "a|b c\\|d \\",
    "line\n\n# heading\n- item\n===",
    *("# heading", "1. item", "- item", "> quote", "---"),
]
PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def shown(source):
    """The kinds of elements that a renderer makes of it, and the text of each block."""
    blocks = PARSER.parse(source)
    inlines = [block.children for block in blocks if block.type == "inline"]
    kinds = {token.type.removesuffix("_open") for token in sum(inlines, blocks) if token.nesting >= 0}
    return kinds - {"inline", "text", "code_inline"}, ["".join(t.content for t in own) for own in inlines]


@pytest.fixture
def client(prefect_api):
    with get_client(sync_client=True) as client:
        yield client


def last_run(client):
    return client.read_flow_runs(sort="EXPECTED_START_TIME_DESC", limit=1)[0]


def artifacts(client, run_id):
    found = client.read_artifacts(flow_run_filter=FlowRunFilter(id={"any_": [run_id]}))
    return {artifact.key: artifact for artifact in found}


def log_of(client, run):
    APILogHandler().flush()
    return "\n".join(log.message for log in client.read_logs(LogFilter(flow_run_id={"any_": [run.id]})))


@pytest.mark.parametrize("text", MARKUP)
def test_markup_stays_text(text):
    assert shown(text) != ({"paragraph"}, [text])
    assert shown(markdown.text(text)) == ({"paragraph"}, [" ".join(text.split())])
    assert shown(markdown.code(text)) == ({"paragraph"}, [" ".join(text.splitlines())])
    kinds, cells = shown(markdown.table([{"a": text, "b": "next"}]))
    assert kinds == {"table", "thead", "tbody", "tr", "th", "td"}
    assert ["".join(cell.split()) for cell in cells] == ["a", "b", "".join(text.split()), "next"]


def test_addresses_do_not_become_links_and_prose_stays_as_it_is():
    for address in (
        "https://example.invalid",
        "www.example.invalid",
        "(WWW.a.invalid)",
        "me@example.invalid",
    ):
        assert markdown.text(f"See {address}") == f"See `{address}`"
    assert (
        markdown.text("They are in /w/unfit/1.jsonl, for now.") == "They are in `/w/unfit/1.jsonl`, for now."
    )
    prose = "मौसम beats single_adapter: +0.120 (95% interval -0.01 to 0.25), K = 3. Run `serve x y`."
    assert markdown.text(prose) == prose
    assert markdown.text("Next, run: funnel-router serve 'a b'") == "Next, run: `funnel-router serve 'a b'`"


def test_a_train_runs_page_has_its_results(shared, client, tiny, tmp_path):
    shared = shutil.copytree(shared, tmp_path / "copy")
    run_id = train(TrainConfig.parse(shared_config(tiny)), str(shared / "bundle"), str(shared / "workspace"))
    pages = client.read_artifacts(
        artifact_filter=ArtifactFilter(key={"any_": ["funnel-router-result"]}),
        flow_run_filter=FlowRunFilter(name={"any_": ["served"]}),
    )
    (page,) = (page for page in pages if run_id in page.data)
    with run_results(Workspace.open(str(shared / "workspace")), run_id) as results:
        advice, comparisons = recommendation(results), list(verdict(results))
        scores = [row["score"] for row in results.rows("summary_scores")]
    blocks = shown(page.data)[1]
    assert advice and comparisons and scores
    assert {line.replace("`", "") for line in (*advice, *comparisons, *scores)} <= set(blocks)
    assert f"Bundle: {(shared / 'bundle').resolve()}" in blocks
    assert f"Its experts: {', '.join(Router.load(shared / 'bundle').experts)}" in blocks
    assert f"Report: {shared}/workspace/reports/{run_id}.html" in blocks

    run = client.read_flow_run(page.flow_run_id)
    assert (run.name, run.state.name, run.state.message) == ("served", "Completed", advice[0])
    table = json.loads(artifacts(client, run.id)["funnel-router-scores"].data)
    assert [row["score"] for row in table] == scores
    assert (
        {"Experts (3)", "One adapter", "Lookup without a model"}
        == {row["system"] for row in table}
        < set(blocks)
    )
    assert "funnel-router-partitions" in artifacts(client, run.id)
    assert "served: " in log_of(client, run) and " validation, " in log_of(client, run)  # the split counts


@managed_flow("noting")
def noting(workspace: str, notes: dict[str, str], flow: str = "synthesize", name: str = "noting") -> str:
    with start_run(flow, name, {}, workspace, ComputeConfig()) as run:
        for kind, text in notes.items():
            run.note(kind, text)
    return run.id


def test_a_latency_runs_page_has_its_timings(client, tmp_path, monkeypatch):
    monkeypatch.setattr("storage.report.page.render_report", lambda *_: b"")
    timed = {"method": "none", "engine": "vllm", "prompt_tokens": 17, "stage": "prefill", "milliseconds": 2.0}
    made_up_run(tmp_path, [sample(0)], [("latency", {}, [timed])], None)
    noting(str(tmp_path), {}, "latency", "made-up")
    (row,) = json.loads(artifacts(client, last_run(client).id)["funnel-router-latency"].data)
    assert (row["tokens"], row["median ms"]) == (17, 2.0)


def test_a_refused_run_stands_out_and_still_returns_its_id(client, tmp_path):
    notes = {"retrained": MARKUP[0], "refused": f"The old bundle is kept. {MARKUP[1]}"}
    run_id = noting(str(tmp_path), notes)
    assert (tmp_path / "runs" / run_id).is_dir()
    run = last_run(client)
    assert (run.state.is_completed(), run.state.name, run.state.message) == (
        True,
        "Refused",
        notes["refused"],
    )
    page = artifacts(client, run.id)["funnel-router-result"]
    assert shown(page.data)[0] == {"heading", "paragraph"} and set(notes.values()) < set(shown(page.data)[1])
    assert shown(page.description) == ({"paragraph"}, [notes["refused"]])

    assert noting(str(tmp_path), {"gate": "It replaces that one."}) != run_id
    assert last_run(client).state.name == "Completed"


def test_a_runs_link_opens_its_own_report_and_nothing_else(client, tmp_path, monkeypatch):
    monkeypatch.setattr("storage.report.page.render_report", lambda results, _: results.run_id.encode())
    monkeypatch.setattr("flows.runtime.run_page._TABLES", {})
    links = {}
    with serving_reports(client, 0) as address:
        Variable.set(VARIABLE, address)
        try:
            for workspace in ("a", "a", "b"):
                run_id = noting(str(tmp_path / workspace), {}, "study")
                page = artifacts(client, last_run(client).id)["funnel-router-result"].data
                links[run_id] = page[page.index("(") + 1 : page.index(")")]
        finally:
            Variable.unset(VARIABLE)
        assert [httpx.get(link).text for link in links.values()] == list(links)
        path, query = links[run_id].split("?")
        for wrong in (
            path,
            f"{path}?run={uuid.uuid4()}",
            f"{address}/{next(iter(links))}.html?{query}",  # of another workspace
            f"{address}/..%2Freport.html?{query}",
        ):
            assert httpx.get(wrong).status_code == 404


@pytest.mark.parametrize(
    ("change", "examples", "message"),
    [
        ({"sources": [{"path": "absent.jsonl"}]}, 0, "absent.jsonl"),
        ({"partition": {"k": [0]}}, 0, "^partition.k.0: Input should be greater than 0, not 0$"),
        ({}, -1, "^examples: Input should be greater than or equal to 0, not -1$"),
    ],
)
def test_bad_input_fails_in_one_line(client, tiny, tmp_path, change, examples, message):
    config = small_config(tmp_path, tiny("llama"), **change)
    with pytest.raises(InputError, match=message) as raised:
        train(config, str(tmp_path / "bundle"), str(tmp_path / "w"), examples)
    run = last_run(client)
    assert (run.state.name, run.state.message) == ("Failed", str(raised.value))
    assert "\n" not in run.state.message
    assert run.state.message in log_of(client, run) and "Traceback" not in log_of(client, run)
    assert isinstance(raised.value, ParameterTypeError) == ("sources" not in change)


@dataclass(frozen=True)
class Failing(Step):
    stage, version, label = "failing", 1, "failing"
    bug: bool

    def build(self, workspace, out):
        raise (KeyError if self.bug else InputError)("no such column")


@managed_flow("failing")
def failing(workspace: str, bug: bool, in_task: bool) -> None:
    with start_run("synthesize", "failing", {}, workspace, ComputeConfig(retries=0)) as run:
        run.build([Failing(bug)]) if in_task else Failing(bug).build(run.workspace, None)


@pytest.mark.parametrize(
    ("bug", "in_task", "error"),
    [(False, True, InputError), (True, True, TasksFailed), (True, False, KeyError)],
)
def test_only_a_bug_keeps_its_traceback(client, tmp_path, bug, in_task, error):
    with pytest.raises(error, match="no such column"):
        failing(str(tmp_path), bug, in_task)
    run = last_run(client)
    assert run.state.is_failed() and ("Traceback" in log_of(client, run)) == bug
    assert "no such column" in artifacts(client, run.id)["funnel-router-result"].data


def test_a_flows_plain_function_still_raises(tmp_path, tiny):
    config = small_config(tmp_path, tiny("llama"), layers=[99])
    with pytest.raises(InputError, match="layers has 99"):
        study.fn(StudyConfig.parse(config), str(tmp_path / "w"))
