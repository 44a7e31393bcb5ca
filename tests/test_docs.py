"""The manual keeps up with the product."""

import re
import shlex
from pathlib import Path

import yaml
from studies import small_config, values
from tiny import DEMO_ROWS, SMOLLM, write_jsonl

from flows.cli import app
from flows.config import StudyConfig
from router_core.data.source import SourceConfig
from router_core.settings import Settings

DOCS = Path(__file__).parents[1] / "docs"


def page(name):
    return (DOCS / f"{name}.md").read_text(encoding="utf-8")


def test_every_setting_and_command_is_documented():
    names = [f"sources.N.{name}" for name in SourceConfig.model_fields]
    for section, field in StudyConfig.model_fields.items():
        nested = isinstance(field.annotation, type) and issubclass(field.annotation, Settings)
        names += [f"{section}.{name}" for name in field.annotation.model_fields] if nested else [section]
    names += [command.callback.__name__.replace("_", "-") for command in app.registered_commands]
    asking = [name.partition(".")[2] for name in names if name.startswith(("judge.", "tagger."))]
    names = [name for name in names if not name.startswith(("judge.", "tagger."))]
    assert [name for name in names if not re.search(f"`{name}[` ]", page("configuration"))] == []
    assert [name for name in asking if not re.search(f"`(tagger.)?{name}[`:]", page("endpoints"))] == []


def test_every_view_is_documented_and_the_example_query_runs(trained):
    assert [name for (name,) in values(trained, "SHOW TABLES") if f"| `{name}` |" not in page("sql")] == []
    assert values(trained, re.search(r"```sql\n(.*?)```", page("sql"), re.DOTALL)[1])


def test_the_python_example_runs(bundle, capsys):
    code = re.search(r"```python\n(.*?)```", page("bundles"), re.DOTALL)[1]
    exec(code.replace('"bundle"', repr(str(bundle()))))
    assert len(capsys.readouterr().out.splitlines()) >= 3


def test_the_examples_of_extending_run(cli, tiny, tmp_path, prefect_api, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scorer, pooler, trained, clusters, library = re.findall(
        r"```python\n(.*?)```", page("extending"), re.DOTALL
    )
    for name, code in (("scorer", scorer), ("pooler", pooler + trained), ("clusters", clusters)):
        (tmp_path / f"my_{name}.py").write_text(code)
    config = small_config(tmp_path, tiny("llama"), encoder={"model": tiny("xlm_roberta")})
    (tmp_path / "faq.yaml").write_text(yaml.safe_dump(config))
    command = shlex.split(
        re.search(r"```sh\nfunnel-router (.*?)```", page("extending"), re.DOTALL)[1].replace("\\\n", "")
    )
    assert re.search(r"routed max_pool .* exact", cli(*command))
    assert "Ridge" in cli(
        "study", "faq.yaml", "--until=partition", "--set=representations=my_pooler.py:Ridge"
    )

    write_jsonl(tmp_path / "faq.jsonl", DEMO_ROWS[:20])
    small = f"{tiny('llama')!r}, encoder={tiny('xlm_roberta')!r}"
    exec(library.replace(f'"{SMOLLM}"', small).replace("faq.csv", "faq.jsonl"), found := {})
    assert found["vectors"].shape == (2, 128)


def test_links_lead_to_files_and_headings():
    def anchors(path):
        headings = re.findall(r"^#+ (.+)$", path.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for source in (DOCS.parent / "README.md", *DOCS.glob("*.md")):
        for file, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", source.read_text(encoding="utf-8")
        ):
            target = source.parent / file if file else source
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((source.name, file, anchor))
    assert broken == []


def test_the_architecture_page_names_files_that_exist():
    packages = ("flows", "tasks", "storage", "router_core")
    files = [path.as_posix() for package in packages for path in (DOCS.parent / package).rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", page("architecture"))
    assert (
        len(named) > 40 and [name for name in named if not any(f.endswith(f"/{name}") for f in files)] == []
    )
