"""The manual keeps up with the product."""

import re
from pathlib import Path

from studies import values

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
