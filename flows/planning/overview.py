"""What `train` would make of the data, in the words that `inspect` prints."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import median_low
from typing import TYPE_CHECKING

from flows.config import StudyConfig
from router_core.data.conversations import conversations_of
from router_core.data.languages import detect_languages
from router_core.data.loading import Loaded
from router_core.data.omissions import Omission
from router_core.data.sample import SPLITS, StudySample
from router_core.data.splits import draw_samples, sample_ids
from router_core.errors import error_context
from router_core.evaluation.automatic import count_scorers

if TYPE_CHECKING:  # it imports transformers, which only `--model` needs
    from router_core.backbone.prompts import Prompter

Fact = tuple[str, str]

_FORMATS = {"qa": "text", "mcq": "multiple choice", "call": "calls"}
_REASONS_SHOWN = 10


def overview(config: StudyConfig, loaded: dict[str, Loaded], with_model: bool) -> dict[str, list[Fact]]:
    """The facts about each source."""
    limits = {source.name: source.limit for source in config.sources}
    samples = {name: own.samples for name, own in loaded.items()}
    drawn = draw_samples(samples, limits, config.seed, "conversations")
    prompter, found = _prompter(config, drawn) if with_model else None, {}
    for name, own in loaded.items():
        rows = [row for row in drawn if row.source == name]
        lengths = _tokens(prompter, rows, own) if prompter else _characters(rows)
        found[name] = [*_contents(config, rows, own), *lengths, *_omitted(own.omissions)]
    return found


def _contents(config: StudyConfig, rows: list[StudySample], loaded: Loaded) -> Iterator[Fact]:
    yield from (("shape", shape) for shape in loaded.shapes)
    yield "rows read", f"{loaded.rows:,}"
    kinds = Counter(_FORMATS[row.format] for row in rows)
    kinds.update("after a tool's result" for row in rows if row.tool_turns)
    kinds.update("with reasoning" for row in rows if "reasoning_content" in row.message)
    yield "replies", f"{len(rows):,} in {len(conversations_of(rows)):,} conversations ({_counts(kinds)})"
    for split in SPLITS:
        units = [row.unit for row in rows if row.split == split]
        yield split, f"{len(units):,} replies in {len(set(units)):,} units"
    if empty := [split for split in SPLITS if all(row.split != split for row in rows)]:
        yield "note", f"Nothing is in {' or '.join(empty)}. Add rows, or check `split` and `group`."
    yield "languages", _counts(Counter(detect_languages(rows)))
    for format, used in count_scorers(rows).items():
        chosen = _counts(used) if len(used) > 1 else min(used)
        judged = config.judge.available and format != "call"
        yield f"scorer for {_FORMATS[format]}", "the judge" if judged else config.scorer or chosen


def _characters(rows: Sequence[StudySample]) -> Iterator[Fact]:
    yield "prompts", _spread((sum(len(t["content"]) for t in row.turns[:-1]) for row in rows), "characters")
    yield "answers", _spread((len(row.reply) for row in rows), "characters")
    yield "cut", "Pass --model to count tokens, and to see what its limits would cut."


def _prompter(config: StudyConfig, rows: Sequence[StudySample]) -> "Prompter":
    from flows.planning.chats import fitted_prompter

    return fitted_prompter(config.backbone, rows, learns_answers=True)


def _tokens(prompter: "Prompter", rows: list[StudySample], loaded: Loaded) -> Iterator[Fact]:
    from flows.planning.chats import template_notes
    from router_core.backbone.limits import Lengths, is_skipped, long_answer, ruinous_cuts
    from router_core.progress import progress

    drawn, lengths, cuts = {row.sample_id: row for row in rows}, [], []
    with progress("tokens", len(rows), "row") as bar:
        for name, origin in zip(sample_ids(rows[0].source, loaded.samples), loaded.origins, strict=True):
            if name in drawn:
                with error_context(": ".join(origin)):
                    lengths.append(Lengths.of(prompter, drawn[name]))
                if is_skipped(prompter, drawn[name]):
                    cuts.append(Omission(*origin, "skipped", long_answer(prompter)))
                else:
                    cuts += [Omission(*origin, "truncated", why) for why in lengths[-1].truncations(prompter)]
                bar.update()
    yield "prompts", _spread((row.prompt for row in lengths), "tokens")
    yield "answers", _spread((row.answer for row in lengths), "tokens")
    yield from (("template", note) for note in template_notes(prompter, rows))
    if reason := ruinous_cuts(prompter, lengths):
        yield "train would stop", reason
    yield from _omitted(cuts)


def _omitted(omissions: Sequence[Omission]) -> Iterator[Fact]:
    counts = Counter((omission.kind, omission.reason) for omission in omissions)
    firsts = {(omission.kind, omission.reason): omission for omission in reversed(omissions)}
    for (kind, reason), count in counts.most_common(_REASONS_SHOWN):
        first = firsts[kind, reason]
        yield kind, f"{count:,}, first at {first.file}, {first.place}: {reason}"
    if rest := sum(count for _, count in counts.most_common()[_REASONS_SHOWN:]):
        yield "skipped or truncated", f"{rest:,} more, for other reasons"


def _counts(counts: Counter[str]) -> str:
    return ", ".join(
        f"{name} {count:,}" for name, count in sorted(counts.items(), key=lambda c: (-c[1], c[0]))
    )


def _spread(lengths: Iterable[int], unit: str) -> str:
    values = list(lengths)
    return f"median {median_low(values):,} {unit}, longest {max(values):,}"
