"""Build a benchmark's data set from its public source, and print it as JSON Lines.

python -m benchmarks.build_data NAME FOLDER [FOLDER] > NAME.jsonl

docs/results.md says where to download each source.
"""

import csv
import json
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from router_core import Sample, read_samples
from router_core.data.units import folded_text, units_of

Row = dict[str, Any]

LOCALES = ["en-US", "de-DE", "fr-FR", "es-ES", "fi-FI", "vi-VN", "zh-CN", "ko-KR"]
SCENARIOS = ["weather", "calendar", "transport", "email", "music", "news", "alarm", "iot"]
OTHER_LOCALES = ["fa-IR", "it-IT", "pt-PT", "ru-RU"]
OTHER_SCENARIOS = ["audio", "cooking", "datetime", "general", "lists"]
OTHER_SCENARIOS += ["play", "qa", "recommendation", "social", "takeaway"]
SUBJECTS = {
    "medicine": ["anatomy", "clinical_knowledge"],
    "physics": ["astronomy", "conceptual_physics"],
    "computing": ["computer_security", "machine_learning"],
    "business": ["management", "marketing"],
    "religion and philosophy": ["philosophy", "world_religions"],
}
# By the name of its folder: the reader, and the file or files in that folder
TASKS = {
    "massive": ("massive", "[de][en]-*.jsonl"),
    "cmmlu": ("cmmlu", "*.csv"),
    "gsm8k": (None, "test.jsonl"),
    "dolly": ("dolly", "open_qa.jsonl"),
    "delucionqa": ("delucionqa", "*.csv"),
}


def calls(
    massive: str, locales: Sequence[str] = LOCALES, scenarios: Sequence[str] = SCENARIOS, size: int = 120
) -> Iterator[Row]:
    """Up to `size` utterances per scenario from MASSIVE's test partition, each in 4 of the locales."""
    utterances: dict[str, dict[str | None, list[Sample]]] = defaultdict(lambda: defaultdict(list))
    for locale in locales:
        path = Path(massive, f"{locale}.jsonl")
        lines = map(json.loads, path.read_text(encoding="utf-8").splitlines())
        tested = {f"massive-{line['id']}" for line in lines if line["partition"] == "test"}
        for sample in read_samples(path, reader="massive"):
            if sample.group in tested:
                utterances[sample.metadata["scenario"]][sample.group].append(sample)
    draw, number = random.Random(0), 0
    for scenario in scenarios:
        groups = list(utterances[scenario].values())
        draw.shuffle(groups)
        for translations in groups[:size]:
            for sample in draw.sample(translations, 4):
                yield _row(sample, scenario) | {"answer": _last_values(sample.answer), "group": f"u{number}"}
            number += 1


def later_calls(massive: str) -> Iterator[Row]:
    """The utterances that `calls` has in no language, each in one."""
    known, groups = {row["question"] for row in calls(massive)}, defaultdict(list)
    for locale in LOCALES:
        for sample in read_samples(Path(massive, f"{locale}.jsonl"), reader="massive"):
            groups[sample.group].append(sample)
    draw = random.Random(0)
    for translations in groups.values():
        sample = draw.choice(translations)
        if sample.metadata["scenario"] in SCENARIOS and not known & {own.question for own in translations}:
            yield _row(sample, sample.metadata["scenario"]) | {"answer": _last_values(sample.answer)}


def exams(mmlu: str, cmmlu: str) -> Iterator[Row]:
    """200 question stems per topic and language. The answer is the text of the right option."""
    draw = random.Random(0)
    for topic, subjects in SUBJECTS.items():
        english = [line for s in subjects for line in _csv(Path(mmlu, f"{s}_test.csv"))]
        chinese = [line[1:] for s in subjects for line in _csv(Path(cmmlu, f"{s}.csv"))[1:]]
        for language, lines in (("en", english), ("zh", chinese)):
            for question, *options, letter in draw.sample(lines, 200):
                answer = options["ABCD".index(letter)]
                yield {"question": question, "answer": answer, "language": language, "topic": topic}


def intents(clinc: str) -> Iterator[Row]:
    """CLINC150 with its authors' splits, less the few questions that an earlier split has too."""
    data, domains = (
        json.loads(Path(clinc, name).read_bytes()) for name in ("data_full.json", "domains.json")
    )
    domain_of = {intent: domain for domain, own in domains.items() for intent in own}
    first_split: dict[str, str] = {}
    for key, split in (("train", "train"), ("val", "validation"), ("test", "test")):
        for question, intent in data[key]:
            if first_split.setdefault(folded_text(question), split) == split:
                labels = {"language": "en", "topic": domain_of[intent], "split": split}
                yield {"question": question, "answer": json.dumps({"name": intent}), **labels}


def out_of_scope(clinc: str) -> Iterator[Row]:
    for question, _ in json.loads(Path(clinc, "data_full.json").read_bytes())["oos_test"]:
        yield {"question": question}


def mix(sources: str) -> Iterator[Row]:
    """500 rows of each of five unlike tasks. The topic is the task.

    So that a CPU can train on it, the longest rows are left out.
    """
    for task, (reader, files) in TASKS.items():
        samples = read_samples(Path(sources, task, files), reader=reader)
        drawn = random.Random(0).sample(samples, min(len(samples), 2000))
        for sample in sorted(drawn, key=lambda s: max(len((s.user_turn + s.answer).encode()), 200))[:500]:
            choices = {"choices": sample.choices} if sample.choices else {}
            yield _row(sample, task) | {"format": sample.format, "group": sample.group, **choices}


def more_test_rows(data: str) -> Iterator[Row]:
    """Split a file 60/10/30 instead of 80/10/10. Translations and repeats of a question stay together."""
    lines = Path(data).read_text(encoding="utf-8").rstrip("\n").split("\n")
    for line, unit in zip(lines, units_of(read_samples(data), "questions"), strict=True):
        share = random.Random(unit).random()
        yield json.loads(line) | {
            "split": "train" if share < 0.6 else "validation" if share < 0.7 else "test"
        }


def _row(sample: Sample, topic: str) -> Row:
    return {"question": sample.question, "answer": sample.answer, "language": sample.language, "topic": topic}


def _last_values(answer: str) -> str:
    """A slot that occurs twice keeps its last value."""
    call = json.loads(answer)
    arguments = {name: v[-1] if isinstance(v, list) else v for name, v in call["arguments"].items()}
    return json.dumps(call | {"arguments": arguments}, ensure_ascii=False)


def _csv(path: Path) -> list[list[str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


BUILDERS: dict[str, Callable[..., Iterable[Row]]] = {
    "calls": calls,
    "other_calls": lambda massive: calls(massive, OTHER_LOCALES, OTHER_SCENARIOS, 50),
    "later_calls": later_calls,
    "exams": exams,
    "intents": intents,
    "out_of_scope": out_of_scope,
    "mix": mix,
    "more_test_rows": more_test_rows,
}

if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in BUILDERS:
        sys.exit(f"{__doc__}\nNAME is one of: {', '.join(BUILDERS)}")
    for row in BUILDERS[sys.argv[1]](*sys.argv[2:]):
        print(json.dumps(row, ensure_ascii=False))
