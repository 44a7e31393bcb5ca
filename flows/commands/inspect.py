"""`funnel-router inspect`."""

import sys
from typing import Annotated, Any, Literal

from typer import Option

from flows.commands import options as opt
from flows.commands.data_options import reads_data
from flows.commands.launching import with_scorer
from flows.commands.output import json_text, print_table
from flows.config_file import is_config, train_config
from router_core.data.loading import load_source
from router_core.data.omissions import announce
from router_core.errors import InputError

_SAMPLES_SHOWN, _CHARACTERS_SHOWN = 20, 160


@reads_data
def inspect(
    file: opt.DataFiles,
    format: Annotated[
        Literal["table", "jsonl"], Option(help="table: the first samples and a summary. jsonl: all samples.")
    ] = "table",
    model: Annotated[
        str | None, Option(metavar="ID", help="Count tokens, and check this model's template and limits.")
    ] = None,
    overrides: opt.Overrides = None,
    scorer: opt.Scorer = None,
    **reading: Any,
) -> None:
    """Show how data files are read, and what `train` would learn, hold out, skip and cut."""
    if (model or scorer) and format == "jsonl":
        flag = "--model" if model else "--scorer"
        raise InputError(f"{flag} changes only the summary, which --format jsonl does not print.")
    has_model = bool(model) or is_config(file)
    config = train_config(file, model if has_model else "none", with_scorer(overrides, scorer), **reading)
    loaded = {source.name: load_source(source) for source in config.sources}
    announce(omission for own in loaded.values() for omission in own.omissions)
    if format == "jsonl":
        for sample in (sample for own in loaded.values() for sample in own.samples):
            print(json_text({field: value for field, value in vars(sample).items() if value}))
        return

    from flows.planning.overview import overview

    for own in loaded.values():
        shown = [vars(sample) for sample in own.samples[:_SAMPLES_SHOWN]]
        filled = [field for field in shown[0] if any(sample[field] for sample in shown)]
        print_table(filled, [[_short(sample[field]) for field in filled] for sample in shown])
        print(f"{len(shown)} of {len(own.samples)} samples; --format jsonl prints them all.", file=sys.stderr)
    for name, facts in overview(config, loaded, has_model).items():
        print_table(["source", name], facts)


def _short(value: Any) -> str | None:
    """A chat's history or tools would fill the screen."""
    text = value if isinstance(value, str) else json_text(value)
    return (f"{text[:_CHARACTERS_SHOWN]}..." if len(text) > _CHARACTERS_SHOWN else text) if value else None
