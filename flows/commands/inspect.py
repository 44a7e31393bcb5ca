"""`funnel-router inspect`."""

import sys
from dataclasses import asdict
from typing import Annotated, Any, Literal

from typer import Option

from flows.commands import options as opt
from flows.commands.data_options import reads_data
from flows.commands.output import json_text, print_table
from router_core import read_samples


@reads_data
def inspect(
    file: opt.DataFile,
    format: Annotated[Literal["table", "jsonl"], Option(help="The output format.")] = "table",
    **reading: Any,
) -> None:
    """Show how a data file is read: its questions, answers and other fields."""
    samples = [asdict(sample) for sample in read_samples(file, **reading)]
    if format == "jsonl":
        for sample in samples:
            print(json_text({field: value for field, value in sample.items() if value}))
    else:
        filled = [field for field in samples[0] if any(sample[field] for sample in samples)]
        shown = [[sample[field] or None for field in filled] for sample in samples[:20]]
        print_table(filled, shown)
        print(f"{len(shown)} of {len(samples)} samples; --format jsonl prints them all.", file=sys.stderr)
