"""The text of a bundle's model card, for the Hugging Face Hub."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import yaml

from router_core.bundle.local_models import is_local
from router_core.bundle.manifest import Manifest, PinnedModel
from router_core.bundle.profile import ExpertProfile, Profiles, shares

_HUB_ID = re.compile(r"[\w.-]+(/[\w.-]+)?", re.ASCII)
_MARKUP = re.compile(r"[!-$&*<>@\[-`{-~]|:(?=\S)|(?<=www)\.", re.IGNORECASE)

_BODY = """\
# {title}

This is a funnel-router bundle for {base}. {summary}

## Experts

{experts}

## Scores

{scores}

## Use

`BUNDLE` is this folder, or its id on the Hugging Face Hub.

```sh
funnel-router describe BUNDLE
funnel-router serve BUNDLE{flag}
```

The server has an OpenAI-compatible API. Ask for the model `auto`, or for an expert by its name.

```python
from router_core import Router

(reply,) = Router.load("BUNDLE"{argument}).generate("Your prompt")
print(reply.route.expert, reply.text)
```

Each folder in `experts/` is also an ordinary PEFT adapter.

## Limits

- The bundle does not contain the base model, and works only with those exact weights. Their licence applies.
- {unlike}
- The scores are on held-out rows of the training data's kind. They do not measure safety.
- Adapters can memorise their training text.
"""


def front_matter(manifest: Manifest, profiles: Profiles) -> str:
    languages = Counter[str]()
    for profile in profiles.values():
        for language, rows in profile.languages.items():
            if code := re.match(r"[a-z]{2,3}(?=$|[-_])", language.lower()):  # the Hub takes only ISO 639
                languages[code[0]] += rows
    values: dict[str, object] = {}
    if model := _hub_id(manifest.base):
        values |= {"base_model": model, "base_model_relation": "adapter"}
    if common := [code for code, rows in languages.most_common() if 100 * rows >= languages.total()]:
        values["language"] = common
    values |= {"pipeline_tag": "text-generation", "tags": ["funnel-router", "lora", "routing"]}
    return yaml.safe_dump(values, sort_keys=False)


def card_body(manifest: Manifest, profiles: Profiles, flags_outliers: bool) -> str:
    """`flags_outliers` is whether the router has a limit beyond which a prompt goes to the fallback."""
    model, count = _hub_id(manifest.base), len(manifest.experts)
    names = {expert.id: expert.name for expert in manifest.experts}
    experts, scores = [], []
    for expert in manifest.experts:
        own = profiles.get(expert.id) or ExpertProfile(rows=0)
        facts = [str(own.rows or ""), shares(own.languages, own.rows), ", ".join(own.words)]
        experts.append([expert.name, expert.id, ", ".join(expert.aliases), *facts])
        scores += [[expert.name, *score.cells()] for score in own.scores]
    name = names.get(manifest.routing.fallback)
    fallback = f"the expert {_text(name)}" if name else "the base model"
    return _BODY.format(
        title="Routed LoRA experts" if count > 1 else "One LoRA adapter",
        base=_text(model) if model else "a base model that was loaded from a local folder",
        summary=f"It holds {count} LoRA adapters, and a router that picks one for each prompt."
        if count > 1
        else "It holds one adapter, which answers every prompt.",
        experts=_table(["Name", "Id", "Aliases", "Training rows", "Languages", "Distinctive words"], experts),
        scores=_scores(scores),
        flag="" if model else " --model FOLDER",
        argument="" if model else ', model="FOLDER"',
        unlike=f"A prompt that is unlike the training data goes to {fallback}. That check misses some."
        if flags_outliers
        else "No prompt is recognised as unlike the training data. The nearest expert answers it.",
    )


def _scores(rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return "None are recorded. `funnel-router evaluate` scores the bundle on your data."
    text = "Each score is the mean over the expert's test rows."
    if any(row[1] == "chrf" for row in rows):
        text += " With `chrf`, correctness was not measured: it only counts overlap with the gold answer."
    if any(row[-1] for row in rows):
        text += " One adapter for all topics answered the same rows. The difference has a 95% interval."
    return (
        f"{text}\n\n{_table(['Expert', 'Scorer', 'Test rows', 'Score', 'One adapter', 'Difference'], rows)}"
    )


def _hub_id(base: PinnedModel) -> str | None:
    return base.model if _HUB_ID.fullmatch(base.model) and not is_local(base) else None


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Without its empty columns."""

    def line(cells: Iterable[str]) -> str:
        filled = (cell for number, cell in enumerate(cells) if any(row[number] for row in rows))
        return f"| {' | '.join(filled)} |"

    return "\n".join([line(columns), line(["---"] * len(columns)), *(line(map(_text, row)) for row in rows)])


def _text(text: str) -> str:
    """Users' text, on one line and with nothing in it that Markdown or HTML would act on."""
    return _MARKUP.sub(r"\\\g<0>", " ".join("".join(c if c >= " " else " " for c in text).split()))
