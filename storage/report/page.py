"""The report's parts as one page that needs no network, and its figures as SVG files."""

import hashlib
import logging
import re
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from pathlib import Path

import vl_convert
from jinja2 import Environment, PackageLoader, StrictUndefined

from router_core.errors import InputError
from storage.report.accuracy import accuracy, coverage
from storage.report.clusters import ari_by_layer, funnel_curves, purity, sensitivity
from storage.report.findings import general_findings
from storage.report.flow import source_flow
from storage.report.loss_curves import loss_curves
from storage.report.parts import Figure, Table, visible
from storage.report.recommendation import recommendation
from storage.report.row_list import row_list
from storage.report.sample_map import sample_map
from storage.report.summaries import summary
from storage.report.timing import latency
from storage.report.verdict import verdict
from storage.warehouse import RunResults
from storage.workspace import Workspace

logger = logging.getLogger(__name__)

_TITLE_END = b": funnel-router report</title>"  # in the head of every release's page
_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
# A note quotes users' text with `repr`, and backticks within those quotes are not markup.
_QUOTED_OR_CODE = re.compile(r"""(?<![^\s(])(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`([^`]+)`(?![\w`]))""")
_SCORED_BY = {
    "layer": "A layer is scored by how similar in content neighbouring samples are.",
    "learning rate": "A learning rate is scored by its probe's loss on new training rows.",
    "total steps": "The steps are those of the trunk and of one decay.",
    "k": "A K is scored by its silhouette.",
    "representation": "A representation is scored by its routed answers.",
}
_BY_ANSWERS = "An adapter or a set of experts is scored by its answers."


def render_report(results: RunResults, workspace: Workspace, with_rows: bool = True) -> bytes:
    """Without `with_rows`, it has neither the test rows nor the questions on the map."""
    runs, parts = results.rows("report_runs"), _parts(results, with_rows)
    run = runs[0]
    specs = {part.name: part.spec() for part in parts if isinstance(part, Figure)}
    templates = Environment(
        loader=PackageLoader("storage", "report"), autoescape=True, undefined=StrictUndefined, finalize=_shown
    )
    templates.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    templates.filters["split_at_code"] = _split_at_code
    page = templates.get_template("page.html").render(
        title=results.title or run["run"],
        run=run,
        notes=[note["text"] for note in results.notes],
        recommendation=recommendation(results),
        findings=list(general_findings(results, runs)),
        verdict=list(verdict(results)),
        rows=row_list(results) if with_rows else None,
        parts=parts,
        specs=specs,
        vega=_vega(workspace) if specs else "",
    )
    return page.encode()


def _shown(value: object) -> object:
    """Scripts and JSON are `Markup`, a subclass, and stay as they are."""
    return visible(value) if type(value) is str else value


def _split_at_code(text: str) -> Iterator[tuple[str, str]]:
    """Pairs of plain text and the code that follows it in backticks."""
    end = 0
    for match in _QUOTED_OR_CODE.finditer(text):
        if match[1]:
            yield text[end : match.start()], match[1]
            end = match.end()
    yield text[end:], ""


def save_report(page: bytes, workspace: Workspace) -> str:
    """Save it as the workspace's `report.html`, unless that is the user's file. Returns its path or URL."""
    for name in ("report.html", "funnel-router-report.html"):
        if _may_hold_report(workspace, name):
            workspace.write_bytes(name, page)
            return workspace.location(name)
        logger.warning("%s is not a report of funnel-router, so it is left alone.", workspace.location(name))
    raise InputError(f"The report has no place. Move {workspace.location('report.html')} away.")


def _may_hold_report(workspace: Workspace, name: str) -> bool:
    if workspace.is_linked(name) or workspace.fs.isdir(workspace.path(name)):
        return False
    head = workspace.fs.head(workspace.path(name), 2**16) if workspace.exists(name) else b""
    return not head or _TITLE_END in head


def save_own_report(page: bytes, workspace: Workspace, run_id: str) -> str:
    """Returns its path or URL. It is never replaced, because after `gc` a new one could lack rows."""
    if not workspace.exists(name := f"reports/{run_id}.html"):
        workspace.write_bytes(name, page)
    return workspace.location(name)


def write_figures(results: RunResults, folder: Path, with_rows: bool = True) -> list[Path]:
    """Only figures that this function wrote, and that nobody has edited since, are replaced."""
    parts = _parts(results, with_rows)
    figures = {folder / f"{part.name}.svg": part for part in parts if isinstance(part, Figure)}
    try:
        if taken := [path.name for path in figures if not _may_hold_figure(path)]:
            raise InputError(
                f"--svg {folder} would replace files that were edited, or come from elsewhere: "
                f"{', '.join(taken)}. Remove them, or choose another folder."
            )
        folder.mkdir(parents=True, exist_ok=True)
        for path, figure in figures.items():
            svg = _NOT_XML.sub(" ", vl_convert.vegalite_to_svg(figure.spec())).encode()
            path.write_bytes(svg + b"\n" + _signature(svg))
    except OSError as error:
        raise InputError(f"Cannot write to {str(folder)!r}: {error.strerror}.") from None
    return list(figures)


def _may_hold_figure(path: Path) -> bool:
    if not path.exists():
        return True
    svg, _, last_line = path.read_bytes().rpartition(b"\n")
    return last_line == _signature(svg)


def _signature(svg: bytes) -> bytes:
    return f"<!-- funnel-router {hashlib.sha256(svg).hexdigest()} -->".encode()


def _parts(results: RunResults, with_rows: bool) -> list[Figure | Table]:
    """Each section yields nothing where the run has no data for it."""
    sections = (
        ari_by_layer,
        purity,
        source_flow,
        _choices,
        sensitivity,
        accuracy,
        coverage,
        latency,
        loss_curves,
        funnel_curves,
    )
    parts = [part for section in sections for part in section(results)]
    return [*parts, *sample_map(results, with_rows), *_data_tables(results)]


def _choices(results: RunResults) -> Iterator[Table]:
    if rows := results.rows("summary_choices"):
        scores = dict.fromkeys(_SCORED_BY.get(row["setting"], _BY_ANSWERS) for row in rows)
        caption = " ".join(["Chosen without test rows and without topic labels.", *scores])
        yield Table("choices", "What the run chose", caption, summary(results, "choices"))


def _data_tables(results: RunResults) -> Iterator[Table]:
    if rows := results.rows("report_sources"):
        yield Table("sources", "Sources", "Each source's rows, and where their topics come from.", rows)
    if rows := results.rows("report_omissions"):
        yield Table(
            "omissions", "Skipped and truncated rows", "The SQL view “omissions” lists each one.", rows
        )
    if rows := results.rows("report_failures"):
        yield Table(
            "failures",
            "Failed requests",
            "A rerun retries rejected and unanswered requests. To retry the others, set retry_failed.",
            rows,
        )


def _vega(workspace: Workspace) -> str:
    """The script that draws the figures. Bundling it takes seconds, so it is cached in the workspace."""
    name = f"vega/{version('vl-convert-python')}.json"
    try:
        return workspace.read_json(name)
    except (FileNotFoundError, ValueError):
        workspace.write_json(name, _bundle())
        return _bundle()


@cache
def _bundle() -> str:
    return vl_convert.javascript_bundle()  # type: ignore[call-arg]  # its stub misses the default
