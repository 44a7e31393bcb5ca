"""The manual keeps up with the product."""

import re
import shlex
from pathlib import Path

import pytest
import yaml
from studies import small_config, values
from tiny import DEMO_ROWS, SMOLLM, write_jsonl
from typer.main import get_command

from docs.reference import reference, settings_of
from flows.cli import app
from flows.config import StudyConfig
from router_core.data.source import SourceConfig
from router_core.synthesis.config import SynthesisConfig

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}
COMMANDS = get_command(app).commands
SETTINGS = settings_of(StudyConfig) | settings_of(SourceConfig, "sources.0.")
each_page = pytest.mark.parametrize("text", PAGES.values(), ids=[path.stem for path in PAGES])


def page(name):
    return PAGES[ROOT / f"docs/{name}.md"]


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(text):
    """The arguments of each `funnel-router` command in the shell examples."""
    script = "".join(blocks(text, "sh")).replace("\\\n", "")
    for name, short in re.findall(r'^(\w+)="(.*)"$', script, re.MULTILINE):
        script = script.replace(f"${name}", short)
    lines = re.findall(r"^funnel-router ([^&\n]*)", script, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def test_the_reference_is_current():
    assert page("reference") == reference(), "Run `make reference`."


def test_the_reference_has_every_flag_and_explains_every_setting():
    flags = {p.opts[0] for c in COMMANDS.values() for p in c.params if p.param_type_name == "option"}
    assert flags <= set(re.findall(r"`(--[\w-]+)", page("reference").replace("[no-]", "")))
    assert [key for key, field in SETTINGS.items() if not field.description] == []


def test_the_manual_is_short():
    assert sum(len(text.split()) for path, text in PAGES.items() if path.parent != ROOT) <= 24_000


@each_page
def test_the_commands_and_settings_that_a_page_shows_exist(text):
    for name, *arguments in commands(text):
        given = COMMANDS[name].make_context(name, arguments).params
        known = settings_of(SynthesisConfig) if name == "synthesize" else SETTINGS
        assert {setting.partition("=")[0] for setting in given.get("overrides") or ()} <= known.keys()

    sections = "|".join({key.partition(".")[0] for key in SETTINGS if "." in key} - {"sources"})
    named = re.findall(rf"`(?:--set '?)?((?:{sections})\.(?!safetensors)\w+)", text)
    assert [key for key in named if key not in SETTINGS] == []


def test_every_view_is_documented(trained):
    views = [name for (name,) in values(trained, "SHOW TABLES")]
    assert views and [name for name in views if f"| `{name}` |" not in page("studies")] == []


def test_the_python_example_runs(bundle, capsys):
    exec(blocks(page("python"), "python")[0].replace('"bundle"', repr(str(bundle()))))
    assert len(capsys.readouterr().out.splitlines()) >= 3


def test_the_examples_of_your_own_methods_run(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, _, library, scorer, pooler, trained, clusters = blocks(page("python"), "python")
    for name, code in (("scorer", scorer), ("pooler", pooler + trained), ("clusters", clusters)):
        (tmp_path / f"my_{name}.py").write_text(code)
    config = small_config(tmp_path, tiny("llama"), encoder={"model": tiny("xlm_roberta")})
    (tmp_path / "faq.yaml").write_text(yaml.safe_dump(config))
    (command,) = commands(page("python"))
    assert re.search(r"Experts \(\d+\) .* max_pool .* exact", cli(*command))
    cli("study", "faq.yaml", "--until=partition", "--set=representations=my_pooler.py:Ridge")
    assert values(tmp_path / "workspace", "SELECT DISTINCT representation FROM partitions") == [("Ridge",)]

    write_jsonl(tmp_path / "faq.jsonl", DEMO_ROWS[:20])
    small = f"{tiny('llama')!r}, encoder={tiny('xlm_roberta')!r}"
    exec(library.replace(f'"{SMOLLM}"', small).replace("faq.csv", "faq.jsonl"), found := {})
    assert found["vectors"].shape == (2, 128)


def test_links_lead_to_files_and_headings():
    def anchors(path):
        headings = re.findall(r"^#+ (.+)$", path.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for source in (*PAGES, ROOT / "CHANGELOG.md", ROOT / "tests/release/README.md"):
        for file, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", source.read_text(encoding="utf-8")
        ):
            target = source.parent / file if file else source
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((source.name, file, anchor))
    assert broken == []


def test_the_code_names_pages_that_exist():
    packages = ("flows", "tasks", "storage", "router_core", "benchmarks")
    files = [
        path for name in packages for kind in ("py", "yaml") for path in ROOT.glob(f"{name}/**/*.{kind}")
    ]
    text = "".join(path.read_text(encoding="utf-8") for path in (*files, ROOT / "prefect.yaml"))
    named = set(re.findall(r"docs/\w+\.md", text))
    assert named and [name for name in named if not (ROOT / name).exists()] == []


@each_page
def test_the_files_that_a_page_names_exist(text):
    named = re.findall(r"\b(?:flows|tasks|storage|router_core|benchmarks|tests)/[\w/.]*[\w/]", text)
    named += [
        f"{name.replace('.', '/')}.py" for name in re.findall(r"(?:-m |`)((?:flows|benchmarks)\.\w+)", text)
    ]
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_architecture_page_names_code_where_it_is():
    named, folders = [], []
    for line in page("architecture").splitlines():
        if not line.startswith("|") or not folders:  # a table's header says where its columns' files are
            folders = [re.findall(r"[Ii]n `([\w/]+/)` $", cell) for cell in line.split("|")[1:]]
        for cell, folder in zip(line.split("|")[1:], folders, strict=False):
            named += ["".join(folder) + name for name in re.findall(r"`([\w/]+\.py)`", cell)]
    assert len(named) > 30 and [name for name in named if not (ROOT / name).exists()] == []

    placed = re.findall(r"`(\w+)`\sin\s`([\w/]+\.py)`", page("architecture"))
    assert len(placed) > 8
    for name, file in placed:
        assert re.search(rf"^(class |def )?{name}\b", (ROOT / file).read_text(encoding="utf-8"), re.M), name
