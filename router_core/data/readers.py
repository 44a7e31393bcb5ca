"""Readers for public data sets: the paper's five (A.3) and some substitutes.

Each reader converts a row of its data set into the fields of a sample.
"""

import re
from ast import literal_eval
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, get_args

from router_core.data.choices import Marked, Reading
from router_core.data.fields import exchanges
from router_core.data.json_files import decoded
from router_core.data.sample import LETTERS, Format
from router_core.data.turns import read_turns
from router_core.errors import InputError

ReaderName = Literal[
    "benchhub_ko", "orca_qa", "medqa", "cnmleqa", "cmmlu", "massive", "delucionqa", "click", "dolly"
]
Values = dict[str, Any]


@dataclass(frozen=True)
class Origin:
    stem: str
    """The name of the row's file, without its suffix."""
    answer_as: Reading | None


@dataclass(frozen=True)
class Reader:
    convert: Callable[[Values, Origin], Values | None]
    """Returns a sample's fields, with the correct option as text, or None for a row to skip."""
    columns: Sequence[str]
    """The columns that identify this data set's files."""
    language: str | None
    format: Format
    hub: tuple[str, str] | None = None
    """The data set's Hub id, and the glob pattern of its files."""
    folder: str | None = None
    """If the download contains a folder with this name, only that folder is read."""
    selective: bool = False
    """Whether the files contain rows that look like valid samples but must not be trained on."""


def _choice(question: Any, options: Any, answer: Any, *readings: Reading) -> Values:
    if not isinstance(options, list | dict):
        raise InputError("the options are not a list.")
    labelled = options if isinstance(options, dict) else dict(zip(LETTERS, options, strict=False))
    texts = {label: "" if text is None else str(text) for label, text in labelled.items()}
    marked = Marked("", texts, str(answer))
    candidates = {text for reading in readings if (text := marked.read(reading))}
    if len(candidates) > 1:
        raise InputError(
            f"the answer {answer!r} may mean {' or '.join(sorted(candidates))}. Set `answer_as`."
        )
    if not candidates:
        raise InputError(f"the answer {answer!r} names none of the options.")
    return {
        "question": question,
        "choices": [text for text in marked.options.values() if text],
        "answer": candidates.pop(),
    }


def _joined(*parts: Any) -> str:
    return "\n\n".join(str(part).strip() for part in parts if part and str(part).strip())


def _benchhub(row: Values, origin: Origin) -> Values | None:
    if row["problem_type"] != "MCQA":
        return None
    question, options = _joined(row.get("context"), row["prompt"]), row["options"]
    if isinstance(options, str):  # some rows hold the list as Python writes it
        with suppress(ValueError, SyntaxError):
            options = literal_eval(options)
    if row.get("answer_str") and isinstance(options, list) and row["answer_str"] in options:
        return _choice(question, options, row["answer_str"], "text")
    # The encoding of `answer` is not documented, so a row is used only if all readings that fit agree.
    readings = [origin.answer_as] if origin.answer_as else get_args(Reading)
    return _choice(question, options, row.get("answer"), *readings)


def _orca(row: Values, origin: Origin) -> Values:
    messages = decoded(row["messages"])
    entries = read_turns("messages", messages if isinstance(messages, list) else [])
    found, _ = exchanges([entry for entry in entries if entry.turn["content"].strip()], "user")
    if not found:
        raise InputError("`messages` holds no user turn with an assistant's answer.")
    first = found[0]
    return {"history": first.history, "question": first.question, "answer": first.answer}


def _medqa(row: Values, origin: Origin) -> Values:
    return _choice(row["question"], row["options"], row["answer_idx"], "label")


def _cnmleqa(row: Values, origin: Origin) -> Values:
    options = {name: row.get(name) for name in ("opa", "opb", "opc", "opd", "ope")}
    return _choice(row["question"], options, row["answer"], "label") | {"id": row.get("id")}


def _cmmlu(row: Values, origin: Origin) -> Values:
    fields = _choice(row["Question"], [row[letter] for letter in "ABCD"], row["Answer"], "label")
    return fields | {"metadata": {"subject": origin.stem}}


def _click(row: Values, origin: Origin) -> Values:
    fields = _choice(_joined(row["paragraph"], row["question"]), row["choices"], row["answer"], "text")
    return fields | {"id": row.get("id"), "metadata": {"subject": origin.stem}}


def _dolly(row: Values, origin: Origin) -> Values:
    exchange = re.fullmatch(r"\s*### Human:(.*?)### Assistant:(.*)", str(row["text"]), re.DOTALL)
    if not exchange:
        raise InputError("`text` is not '### Human: ... ### Assistant: ...'.")
    return {"question": exchange[1].strip(), "answer": exchange[2].strip()}


def _massive(row: Values, origin: Origin) -> Values:
    slots: dict[str, list[str]] = {}
    for name, value in re.findall(r"\[(\w+) ?: ?([^\]]*)\]", str(row["annot_utt"])):
        slots.setdefault(name, []).append(value.strip())
    arguments = {name: values if len(values) > 1 else values[0] for name, values in slots.items()}
    return {
        "id": f"{row['locale']}-{row['id']}",
        "question": row["utt"],
        "answer": row["intent"] and {"name": row["intent"], "arguments": arguments},
        "language": str(row["locale"]).partition("-")[0],
        "group": f"massive-{row['id']}",  # keeps all translations of an utterance in one split
        "metadata": {"scenario": row["scenario"], "locale": row["locale"]},
    }


def _delucionqa(row: Values, origin: Origin) -> Values | None:
    marks = [str(row[name]).strip().casefold() for name in ("Label", "Answerable", "Does_not_answer")]
    if marks != ["not hallucinated", "true", "false"]:
        return None
    return {"id": row.get("sample_id"), "question": row["Question"], "answer": row["Answer"]}


READERS: dict[ReaderName, Reader] = {
    "benchhub_ko": Reader(
        _benchhub, ("problem_type", "prompt", "options"), "ko", "mcq", ("BenchHub/BenchHub-Ko", "*train*")
    ),
    "orca_qa": Reader(
        _orca, ("messages",), "en", "qa", ("microsoft/orca-agentinstruct-1M-v1", "*open_domain_qa*")
    ),
    "medqa": Reader(
        _medqa,
        ("question", "options", "answer_idx"),
        "en",
        "mcq",
        ("GBaker/MedQA-USMLE-4-options", "*train*"),
    ),
    "cnmleqa": Reader(
        _cnmleqa, ("question", "opa", "opb", "answer"), "zh", "mcq", ("zonghui/CNMLEQA", "*10k*.json")
    ),
    "cmmlu": Reader(
        _cmmlu, ("Question", *"ABCD", "Answer"), "zh", "mcq", ("haonan-li/cmmlu", "cmmlu_v1_0_1.zip"), "test"
    ),
    "massive": Reader(_massive, ("id", "locale", "scenario", "intent", "utt", "annot_utt"), None, "call"),
    "delucionqa": Reader(
        _delucionqa,
        ("Question", "Answer", "Label", "Answerable", "Does_not_answer"),
        "en",
        "qa",
        selective=True,
    ),
    "click": Reader(_click, ("paragraph", "question", "choices", "answer"), "ko", "mcq"),
    "dolly": Reader(_dolly, ("text",), "en", "qa"),
}
