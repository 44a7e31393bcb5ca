"""The report's list of test rows, in a real browser."""

import shutil
from contextlib import contextmanager
from dataclasses import replace

import pytest
from made_up_runs import ROUTED, answers, made_up_run, sample
from playwright.sync_api import sync_playwright

from flows.commands.report import report
from storage.report.page import render_report
from storage.report.row_list import MAX_CHARACTERS, row_list
from storage.warehouse import run_results

needs_browser = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")

MARKUP = "<!--<script></script><script>window.ran=1</script><img src=x onerror=window.ran=1> {{ 1 }} &amp;"
NAMES = {"c0": "मौसम", "c1": MARKUP[:60]}
LANGUAGES = ["en", "hi", "zh", "<b>", "ar"]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Book a zeppelin"},
    {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "book_flight"}}]},
]
SPECIAL = {
    1: {"question": MARKUP, "answer": MARKUP},
    2: {"question": "abc\u202edef\x00"},
    3: {"question": "x" * 300_000},
    4: {"history": CHAT},
    5: {"question": "Pick", "choices": ["red", "green"], "answer": "green", "format": "mcq"},
    901: {"question": "आज मौसम कैसा है"},
    902: {"question": "明天会下雨吗"},
    903: {"question": "Die GRÖSSE der Straße"},
    904: {"question": "هل ستمطر غدا"},
    905: {"answer": "ΟΔΟΣ 날씨 ＡＢＣＤ"},
    906: {"question": "मसम"},
}
GRADED_FROM = 900  # these rows are scored by chrF


def expert_scores(size):
    """The last row has no verdict."""
    return [float(n % 3 > 0) if n < GRADED_FROM else n % 10 / 10 for n in range(size - 1)] + [None]


def single_scores(size):
    return [float(n % 4 > 0) for n in range(size)]


def scored(scores, said):
    return [
        row | {"scorer": "exact" if n < GRADED_FROM else "chrf", "answer": f"{said} said {n}"}
        for n, row in enumerate(answers(scores))
    ]


@pytest.fixture(scope="module", params=[1000, pytest.param(10_000, marks=pytest.mark.long)])
def size(request):
    return request.param


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, size):
    folder = tmp_path_factory.mktemp("rows")
    samples = [
        sample(n, language=LANGUAGES[n % 5], unit=f"u{n % 50}", **SPECIAL.get(n, {})) for n in range(size)
    ]
    mapped = [
        {"sample_id": s.sample_id, "x": n, "y": n % 7, "cluster": 0} for n, s in enumerate(samples[10:40])
    ]
    epochs = [{"epoch": epoch, "split": "train", "loss": 1 / epoch, "cosine": 0.5} for epoch in (1, 2)]
    tables = [
        ("answers", {"system": "routed", **ROUTED}, scored(expert_scores(size), "expert")),
        ("answers", {"system": "base"}, scored([0.0] * size, "base")),
        (
            "answers",
            {"system": "single_adapter", "regime": "all_layers"},
            scored(single_scores(size), "single"),
        ),
        *((table, ROUTED, mapped) for table in ("points", "assignments")),
        ("funnel_curves", {"layer": 1}, epochs),
    ]
    made_up_run(folder, samples, tables, notes=[("gate", f"{MARKUP}\u202e")], written={"experts": NAMES})
    return folder


@pytest.fixture(scope="module")
def opened(workspace):
    """Opens the report. When that block ends, nothing may have been logged, requested or run."""
    report(str(workspace))
    address = shutil.copy(workspace / "report.html", workspace / "whole.html").as_uri()

    @contextmanager
    def page_in(browser, **device):
        with browser.new_context(offline=True, **device) as context:
            page, problems, requests = context.new_page(), [], []
            page.on("console", lambda message: problems.append(message.text))
            page.on("pageerror", problems.append)
            page.on("request", lambda request: requests.append(request.url))
            page.goto(address, timeout=120_000)
            page.wait_for_selector("body.drawn", timeout=120_000)
            yield page
            assert (problems, requests, page.evaluate("window.ran")) == ([], [address], None)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-quic"]
        )
        yield lambda **device: page_in(browser, **device)


def shown(page):
    return [int(name[-5:]) for name in page.locator("#row-list .id bdi").all_text_contents()]


@needs_browser
def test_the_rows_can_be_searched_filtered_and_paged(opened, size):
    def assert_lists(page, wanted):
        assert shown(page) == wanted[:10]
        assert f" of {len(wanted):,} that match, among {size:,}." in page.inner_text("#row-count")

    experts, singles, end = expert_scores(size), single_scores(size), size - 10
    with opened() as page:
        assert (shown(page), page.inner_text("#row-count")) == ([*range(10)], f"Rows 1 to 10 of {size:,}.")
        for button, first in [
            ("Next", 10),
            ("Last", end),
            ("Next", end),
            ("Previous", end - 10),
            ("First", 0),
        ]:
            page.locator(f"#rows button[value={button}]").first.press("Enter")
            assert shown(page) == [*range(first, first + 10)]
            assert page.evaluate("document.activeElement.value") == button
        page.select_option("#row-size", "50")
        page.locator("#rows button[value=Next]").last.click()
        assert shown(page) == [*range(50, 100)]
        page.select_option("#row-size", "10")

        searches = {"मौसम": 901, "下雨": 902, "strasse größe": 903, "ستمطر": 904, "οδός 날씨 abcd": 905}
        searches |= {
            "मसम": 906,
            "ZEPPELIN": 4,
            "book_flight": 4,
            "green": 5,
            "</script>": 1,
            "test-00777": 777,
        }
        for words, number in searches.items():
            page.fill("#row-search", words)
            assert_lists(page, [number])
        page.fill("#row-search", ".*")
        assert (shown(page), page.inner_text("#row-count")) == ([], "No row matches.")
        page.fill("#row-search", "")

        def where(expert, single=(True, False), threshold=0.5):
            return [
                n
                for n in range(size - 1)
                if (experts[n] >= (threshold if n >= GRADED_FROM else 1)) == expert
                and bool(singles[n]) in single
            ]

        for label, wanted in {
            "Experts (2): right": where(True),
            "Experts (2): wrong": where(False),
            "Experts (2): unscored": [size - 1],
            "One adapter: wrong": [*range(0, size, 4)],
            "Experts (2): right, One adapter: wrong": where(True, [False]),
            "Experts (2): wrong, One adapter: right": where(False, [True]),
        }.items():
            page.select_option("#row-result", label=label)
            assert_lists(page, wanted)
        page.fill("#row-threshold", "0.8")
        assert_lists(page, wanted := where(False, [True], 0.8))
        page.select_option("#row-expert", label=NAMES["c1"])
        assert_lists(page, wanted := [n for n in wanted if n % 2])
        page.select_option("#row-language", label="<b>")
        assert_lists(page, wanted := [n for n in wanted if n % 5 == 3])
        page.fill("#row-search", "33")
        assert_lists(page, [n for n in wanted if "33" in str(n)])


@needs_browser
def test_text_stays_text_and_fits_a_phone(opened):
    with opened(viewport={"width": 390, "height": 800}, has_touch=True) as page:
        rows = page.locator("#row-list article")
        assert page.inner_text("#recommendation").startswith(f"{MARKUP}\\u202e\n")
        assert rows.nth(1).locator(".text").all_text_contents() == [
            *(MARKUP, MARKUP),
            *("base said 1", "single said 1", "expert said 1"),
        ]
        assert rows.nth(3).locator(".title").all_text_contents()[1:] == [
            "Base model: wrong (exact: 0)",
            "One adapter: right (exact: 1)",
            "Experts (2): wrong (exact: 0)",
        ]
        assert page.locator("#row-list .expert bdi").all_text_contents()[:2] == [*NAMES.values()]
        questions = page.locator("#row-list .question .text")
        assert questions.all_text_contents()[2:6:3] == ["abc\\u202edef\\x00", "Pick\nA. red\nB. green"]
        assert len(questions.nth(3).inner_text()) == 401
        rows.nth(3).get_by_text("Show all").press("Enter")
        assert questions.nth(3).inner_text() == "x" * MAX_CHARACTERS + "… (280,000 more characters)"
        rows.nth(4).locator("summary").press("Enter")
        assert "system: Be brief.\nuser: Book a zeppelin" in rows.nth(4).inner_text()

        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert page.is_visible("#map .cue")
        page.locator("#map .mark-symbol.role-mark path").first.tap()
        assert "question: question 10\n" in page.inner_text("#map .picked")
        epochs = page.locator("#funnel-training [aria-label^=X-axis] .role-axis-label").first
        assert epochs.locator("text").all_text_contents() == ["1", "2"]
        page.set_viewport_size({"width": 1280, "height": 800})
        page.wait_for_selector("#map .cue", state="hidden")


def test_no_rows_leaves_out_every_question_and_answer(cli, workspace, tmp_path):
    cli("report", "--workspace", workspace, "--no-rows", "--svg", tmp_path)
    for file in (workspace / "report.html", tmp_path / "map.svg"):
        text = file.read_text(encoding="utf-8")
        assert "cluster" in text
        assert [words for words in ("question 10", "gold 10", "expert said") if words in text] == []


def test_a_retraining_run_lists_the_previous_bundles_answers(tmp_path):
    """Its systems have no partition. Half of a surrogate pair cannot be encoded, and must not fail it."""
    mean = {"scorer": "exact", "n": 2, "failed": 0, "score": 0.5, "ci_low": 0.0, "ci_high": 1.0}
    tables = []
    for system, scores in {"routed": [1.0, 0.0], "previous": [0.0, 0.0]}.items():
        tables.append(("answers", {"system": system}, answers(scores)))
        tables.append(("scores", {"system": system}, [mean | {"source": s} for s in ("faq", "overall")]))
    workspace = made_up_run(tmp_path, [sample(0), sample(1)], tables)
    with run_results(workspace) as results:
        notes, names = [{"kind": "retrained", "text": "note \ud83d"}], {"c1": "name \ud83d"}
        results = replace(results, notes=notes, written={"experts": names})
        data, page = row_list(results).data, render_report(results, workspace).decode()
    assert data["systems"] == ["Previous bundle", "New bundle"]
    rows = [(data["texts"][row["expert"]], row["scores"]) for row in data["rows"]]
    assert rows == [("c0", [0, 1]), ("name \\ud83d", [0, 0])]
    assert (
        page.index("note \\ud83d") < page.index("reload the server") < page.index("<td>Previous bundle</td>")
    )


def test_a_study_lists_its_best_routed_system_and_says_so(tmp_path):
    systems = {(1, "all_layers"): [1.0, 0.0], (1, "plugin"): [0.0, 1.0], (2, "plugin"): [1.0, 1.0]}
    tables = [
        ("answers", ROUTED | {"system": "routed", "layer": layer, "regime": regime}, answers(own))
        for (layer, regime), own in systems.items()
    ]
    with run_results(made_up_run(tmp_path, [sample(0), sample(1)], tables)) as results:
        found = row_list(results)
    assert "Of the 3 sets of experts" in found.caption and "funnel, layer 2, in the plugin" in found.caption
    assert [row["scores"] for row in found.data["rows"]] == [[1], [1]]
