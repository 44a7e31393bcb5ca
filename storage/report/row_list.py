"""The report's list of test rows, with each system's answer. `row_list.html` shows it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from router_core.data.sample import LETTERS
from router_core.evaluation.scorers import graded_scorers
from storage.report.experts import ExpertNames, best_of, which_experts
from storage.report.names import ONE_ADAPTER, SYSTEMS, Row, system_name
from storage.report.parts import visible
from storage.report.verdict import answers_by_system, best_routed, ship_choice, shipped_system
from storage.warehouse import RunResults

MAX_CHARACTERS = 20_000  # per text

_JSON = re.compile(r'[\[{]\s*"')
# An escaped backslash, or the escapes of characters outside ASCII
_ESCAPES = re.compile(r"\\\\|((?:\\u(?!00[0-7])[0-9a-fA-F]{4})+)")


@dataclass(frozen=True)
class RowList:
    caption: str
    data: dict[str, Any]


def row_list(results: RunResults) -> RowList | None:
    """None if the run has no routed answers."""
    if not (candidates := best_routed(results)):
        return None
    routed = best_of(candidates)
    answers = answers_by_system(results, routed)
    single = next((name for name in ONE_ADAPTER if name in answers), None)
    titles = {name: SYSTEMS[name] for name in ("base", "previous", single) if name and name in answers}
    titles["routed"] = system_name(routed)

    # Chats repeat their system prompt and their earlier turns, so each text is stored once.
    texts: dict[str, int] = {}

    def number(text: str) -> int:
        return texts.setdefault(text, len(texts))

    names, rows = ExpertNames.of(results), []
    for sample in results.rows("report_test_rows"):
        if (own := answers["routed"].get(sample["sample_id"])) is None:
            continue
        said = [answers[system].get(sample["sample_id"], {}) for system in titles]
        options = (
            f"{letter}. {text}" for letter, text in zip(LETTERS, sample["choices"] or (), strict=False)
        )
        rows.append(
            {
                "id": number(sample["id"] or sample["sample_id"]),
                "source": number(sample["source"]),
                "language": number(sample["language"]),
                "expert": number(names.expert(own["expert"])),
                "history": [number(turn) for turn in _turns(sample["history"])],
                "question": number("\n".join([sample["question"], *options])),
                "toolTurns": [number(turn) for turn in _turns(sample["tool_turns"])],
                "gold": number(_unescaped(sample["answer"])),
                "scorer": own["scorer"],
                "answers": [number(_unescaped(row.get("answer") or "")) for row in said],
                "scores": [row.get("score") for row in said],
            }
        )
    partial = {row["scorer"] for row in rows if not {*row["scores"]} <= {0, 1, None}}
    graded = sorted({row["scorer"] for row in rows} & {*partial, *graded_scorers()})
    data = {"systems": [*titles.values()], "graded": graded, "texts": [*map(_cell, texts)], "rows": rows}
    return RowList(" ".join(_caption(results, candidates)), data)


def _caption(results: RunResults, candidates: list[Row]) -> Iterator[str]:
    yield from which_experts(candidates)
    if shipped_system(ship_choice(results)) != "routed":
        yield "The bundle holds one adapter and not the experts, so the experts go by their ids."


def _turns(stored: str | None) -> Iterator[str]:
    for turn in json.loads(stored or "null") or ():
        calls = json.dumps(turn["tool_calls"], ensure_ascii=False) if turn.get("tool_calls") else ""
        yield _unescaped(f"{turn['role']}: {' '.join(filter(None, [turn.get('content'), calls]))}")


def _unescaped(text: str) -> str:
    """JSON with its letters in place of their escapes. It is not parsed, because an answer may be cut off."""
    if not _JSON.search(text):
        return text
    return _ESCAPES.sub(lambda match: json.loads(f'"{match[1]}"') if match[1] else match[0], text)


def _cell(text: str) -> str:
    cut = len(text) - MAX_CHARACTERS
    return visible(text[:MAX_CHARACTERS]) + (f"… ({cut:,} more characters)" if cut > 0 else "")
