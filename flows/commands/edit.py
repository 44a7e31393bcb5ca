"""`funnel-router edit`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from flows.commands import options as opt
from flows.commands.console import loading_libraries
from router_core.bundle.edits import Edits
from router_core.bundle.folder import Bundle
from router_core.bundle.hub import locate_source


def edit(
    bundle: opt.BundlePath,
    out: opt.Out,
    rename: Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Give an expert a new name.")] = None,
    merge: Annotated[
        list[str] | None, Option(metavar="A,B", help="Make one expert of these, with the first one's name.")
    ] = None,
    drop: Annotated[
        list[str] | None, Option(metavar="A", help="Remove an expert. Its prompts go to the fallback.")
    ] = None,
    force: opt.Force = False,
) -> None:
    """Rename, merge or drop experts. Their old names keep working. Each option can be repeated."""
    opened = Bundle.open(locate_source(bundle, out))
    edits = Edits.parse(opened.manifest, rename or [], merge or [], drop or [])
    with loading_libraries():
        from router_core.bundle.editing import edited_draft
        from router_core.bundle.publishing import publish

    written = publish(edited_draft(opened, edits), Path(out), force=force)
    old, new, fallback = opened.names, written.names, written.manifest.routing.fallback
    for expert_id, name in edits.names.items():
        print(f"Renamed {old[expert_id]} to {name}.")
    for group in edits.merges:
        print(f"Merged {', '.join(old[expert_id] for expert_id in group)} into {new[group[0]]}.")
    if opened.manifest.routing.fallback in edits.drops:
        print(f"The fallback is now {new[fallback]}.")
    for expert_id in edits.drops:
        print(f"Dropped {old[expert_id]}. Its prompts go to the fallback, {new[fallback]}.")
    print(f"Wrote the bundle {out}. The old names still work.")
    if edits.merges:
        print(
            "A merged adapter is an average, and has no score yet. To train it on its rows, run: "
            f"funnel-router train FILE --from {out} --out {out}"
        )
