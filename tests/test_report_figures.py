"""Colours, captions and latency figures, on a run with made-up results."""

import pytest
import vl_convert
from made_up_runs import ROUTED, made_up_run, sample

from storage.report.page import _parts
from storage.warehouse import run_results

# The machine was twice as fast while the Funnel was timed.
TIMES = {"average": {"none": 20.0, "average": 22.0}, "funnel": {"none": 10.0, "funnel": 15.0}}


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    samples = [sample(n, split, topic=f"t{n % 2}") for n in range(4) for split in ("train", "test")]
    clusters = [{"sample_id": s.sample_id, "cluster": n // 4} for n, s in enumerate(samples)]
    score = [
        {"source": "overall", "scorer": "exact", "n": 4, "failed": 0, "score": 0.5, "ci_low": 0, "ci_high": 1}
    ]
    tables = [
        ("scores", {"system": "base"}, score),
        ("omissions", {}, [{"source": "faq", "reason": "empty"}]),
    ]
    for layer in (1, 2):
        tables.append(("scores", {"system": "multi_task", "layer": layer, "regime": "plugin"}, score))
        for k in (2, 3):
            columns = ROUTED | {"partition_id": f"{layer} {k}", "layer": layer, "k": k, "reducer": "none"}
            tables.append(("assignments", columns | {"stage": "partition", "seed": 0}, clusters))
            tables.append(("scores", columns | {"system": "routed"}, score))
    for pooler, times in TIMES.items():
        timed = {"engine": "transformers", "prompt_tokens": 17, "repeat": 0, "stage": "prefill"}
        rows = [timed | {"method": method, "milliseconds": time} for method, time in times.items()]
        rows.append(timed | {"method": pooler, "stage": "head", "milliseconds": 1.0})
        tables.append(("latency", {"partition_id": pooler}, rows))
    with run_results(made_up_run(tmp_path_factory.mktemp("figures"), samples, tables, None)) as results:
        return {part.name: part for part in _parts(results, with_rows=True)}


def find(tree, wanted):
    """Each dict in a spec or a scene that `wanted` accepts, outermost first."""
    if isinstance(tree, dict) and wanted(tree):
        yield tree
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from find(child, wanted)


def test_a_system_has_one_colour_in_all_figures(parts):
    pairs = {
        pair
        for name in ("ari", "accuracy", "plugin-by-layer", "sensitivity", "prefill")
        for scale in find(parts[name].spec(), lambda node: {"domain", "range"} <= node.keys())
        for pair in zip(scale["domain"], scale["range"], strict=True)
    }
    assert sorted(name for name, _ in pairs) == [
        "Base model",
        "Multi-task adapter",
        "average",
        "funnel",
        "none",
    ]
    assert len({colour for _, colour in pairs}) == 5


@pytest.mark.parametrize(("name", "lines"), [("plugin-by-layer", 3), ("sensitivity", 2)])
def test_no_two_lines_of_a_panel_look_alike(parts, name, lines):
    scene = vl_convert.vegalite_to_scenegraph(parts[name].spec())
    looks = [
        (number, line["items"][0]["stroke"], str(line["items"][0].get("strokeDash")))
        for cell in find(scene, lambda node: node.get("name") == "cell")
        for number, panel in enumerate(cell["items"])
        for line in find(panel, lambda node: node.get("marktype") == "line")
    ]
    assert len(looks) == len(set(looks)) == lines


def test_captions_name_only_what_the_run_had(parts):
    assert {"ari", "prefill", "routing-parts", "sources", "omissions"} <= parts.keys()
    captions = " ".join(part.caption for part in parts.values())
    assert [word for word in ("encoder", "two_pass", "UMAP", "`") if word in captions] == []


def test_times_and_ratios_agree_although_the_machines_speed_drifts(parts):
    found = {r["method"]: (r["median ms"], r["x no routing"], r["raw ms"]) for r in parts["prefill"].rows}
    assert found == {"none": (15, 1, 15), "average": (16.5, 1.1, 22), "funnel": (22.5, 1.5, 15)}
