"""Time LoRA steps that learn every turn of their chats, against steps that learn only the last turn.

python -m benchmarks.all_turns CHATS.jsonl [MODEL]

A step has one chat, and its time includes rendering and tokenizing it.
"""

import sys
from collections.abc import Iterator

from benchmarks.timing import describe, timed
from router_core import Sample, read_samples
from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import load_backbone
from router_core.backbone.resolve import resolve_model
from router_core.data.conversations import conversations_of
from router_core.experts.adapters import new_adapter
from router_core.experts.config import LoraSettings
from router_core.experts.examples import examples_of
from router_core.experts.training import training_steps

CHATS = 4


def main(data: str, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    backbone = load_backbone(resolve_model(BackboneConfig(model=model, max_tokens=4096)))
    chats, settings = conversations_of(read_samples(data))[:CHATS], LoraSettings()

    def steps(own: list[list[Sample]]) -> Iterator[float]:
        batches = (list(examples_of(backbone.prompter, chat)) for chat in own)
        return training_steps(backbone, batches, settings, len(own))

    with new_adapter(backbone, settings, 0):
        next(steps([chats[0][-1:]]))  # a warm-up
        sides = steps(chats), steps([chat[:1] for chat in chats])
        seconds = [[timed(side.__next__)[0] for side in sides] for _ in chats]
    every, last = map(sum, zip(*seconds, strict=True))
    print(f"{len(chats)} chats with {sum(map(len, chats))} replies, on {describe(backbone.model.device)}")
    print(f"  all turns {every:.3g} s, the last turn {last:.3g} s: {every / last:.2f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
