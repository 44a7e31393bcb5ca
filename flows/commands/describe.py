"""`funnel-router describe`."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from flows.commands import options as opt
from flows.commands.output import json_text, print_table
from router_core.bundle.folder import Bundle
from router_core.bundle.profile import ExpertProfile, question_digest, read_profiles, shares

_PROMPTS_SHOWN, _CHARACTERS_SHOWN = 3, 160


def describe(
    bundle: opt.BundlePath,
    format: Annotated[
        Literal["table", "json"], Option(help="json has one object per expert, with nothing left out.")
    ] = "table",
    workspace: Annotated[
        str | None,
        Option(metavar="DIR", help="The workspace that has the typical prompts' text. Default: workspace."),
    ] = None,
) -> None:
    """Show what each expert of a bundle holds, and how it scored against one adapter."""
    opened = Bundle.open(bundle)
    manifest, profiles = opened.manifest, read_profiles(opened)
    typical = {e.id: profiles[e.id].typical for e in manifest.experts if e.id in profiles and not e.examples}
    texts = _questions(workspace, [digest for own in typical.values() for digest in own])
    prompts = {
        e.id: e.examples or [texts[digest] for digest in typical.get(e.id, []) if digest in texts]
        for e in manifest.experts
    }
    if format == "json":
        print(json_text(_records(opened, profiles, prompts)))
    else:
        _print_tables(opened, profiles, prompts)

    if unknown := [expert.name for expert in manifest.experts if expert.id not in profiles]:
        print(
            f"An earlier release wrote {', '.join(unknown)}, without sizes, words or scores. To get them, "
            "run `export` on the workspace that trained the bundle. `evaluate` scores it on any file.",
            file=sys.stderr,
        )
    if any(own and not prompts[expert_id] for expert_id, own in typical.items()):
        print(
            "The bundle holds no training text. To see typical prompts, name the workspace that trained it "
            "with --workspace, or train or export it with --examples 3.",
            file=sys.stderr,
        )


def _questions(workspace: str | None, digests: list[str]) -> dict[str, str]:
    """The text of training questions, by digest. A bundle's experts can come from several runs.

    A workspace that the user names must exist. The default one need not.
    """
    if workspace is None and not Path("workspace/workspace.json").exists():
        return {}
    from storage.artifacts import Artifact
    from storage.workspace import Workspace

    space, wanted, found = Workspace.open(workspace or "workspace"), set(digests), dict[str, str]()
    for key in space.names_in("artifacts/samples"):
        if len(found) < len(wanted) and (samples := Artifact(space, "samples", key)).is_intact():
            questions = samples.table("samples.parquet", ["question"])["question"].to_pylist()
            found |= {digest: text for text in questions if (digest := question_digest(text)) in wanted}
    return found


def _records(
    bundle: Bundle, profiles: Mapping[str, ExpertProfile], prompts: Mapping[str, list[str]]
) -> list[dict[str, Any]]:
    routing, unknown = bundle.manifest.routing, ExpertProfile(rows=0).model_dump() | {"rows": None}
    return [
        expert.model_dump(include={"id", "name", "aliases", "rank"})
        | {"fallback": expert.id == routing.fallback, "added": expert.id in routing.added}
        | (profiles[expert.id].model_dump() if expert.id in profiles else unknown)
        | {"typical": prompts[expert.id]}
        for expert in bundle.manifest.experts
    ]


def _print_tables(
    bundle: Bundle, profiles: Mapping[str, ExpertProfile], prompts: Mapping[str, list[str]]
) -> None:
    routing, contents, scores = bundle.manifest.routing, [], []
    for expert in bundle.manifest.experts:
        profile = profiles.get(expert.id) or ExpertProfile(rows=0)
        about = [f"id {expert.id}", f"rank {expert.rank}"]
        about += [f"{profile.rows} training rows"] * (expert.id in profiles)
        about += ["the fallback"] * (expert.id == routing.fallback) + ["added"] * (expert.id in routing.added)
        facts = {"aliases": ", ".join(expert.aliases), "words": ", ".join(profile.words)}
        for kind in ("languages", "topics", "endpoints", "tags"):
            facts[kind] = shares(getattr(profile, kind), profile.rows)
        lines = [", ".join(about), *(f"{kind}: {text}" for kind, text in facts.items() if text)]
        lines += [f"> {_short(prompt)}" for prompt in prompts[expert.id][:_PROMPTS_SHOWN]]
        contents.append([expert.name, "\n".join(lines)])
        scores += [[expert.name, *score.cells()] for score in profile.scores]
    if routing.dropped:
        contents.append(
            ["(dropped)", f"{', '.join(routing.dropped)}: sent to {bundle.names[routing.fallback]}"]
        )

    print_table(["expert", "what it holds"], contents)
    if scores:
        columns = ["expert", "scorer", "questions", "score", "One adapter", "difference"]
        shown = len(columns) if any(row[-1] for row in scores) else -2
        print_table(columns[:shown], [row[:shown] for row in scores], "Scores on the test split")


def _short(prompt: str) -> str:
    line = " ".join(prompt.split())
    return f"{line[:_CHARACTERS_SHOWN]}..." if len(line) > _CHARACTERS_SHOWN else line
