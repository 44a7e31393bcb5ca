"""The token sequences that an adapter trains on. One sequence holds all the turns of a chat that it can."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from router_core.backbone.batching import batches_by_prefix
from router_core.backbone.config import BackboneConfig
from router_core.backbone.prompts import Prompter
from router_core.backbone.replies import WrittenReply, reply_tokens, write_reply
from router_core.backbone.tokenizing import tokens_between
from router_core.data.conversations import conversations_of
from router_core.data.prefixes import shared_length
from router_core.data.sample import Sample
from router_core.team import TEAM


@dataclass(frozen=True)
class Example:
    ids: list[int]
    learned: list[int]
    """The positions of the tokens that have a loss, in order. The last token is one of them."""


def training_items(config: BackboneConfig, samples: Sequence[Sample]) -> list[list[Sample]]:
    """What a batch counts: conversations, or with `chat_format: plain` single replies."""
    return conversations_of(samples) if config.chat_format == "model" else [[s] for s in samples]


def to_examples(prompter: Prompter, samples: Sequence[Sample]) -> list[Example]:
    return [
        example
        for item in training_items(prompter.config, samples)
        for example in examples_of(prompter, item)
    ]


def examples_of(prompter: Prompter, conversation: Sequence[Sample]) -> Iterator[Example]:
    """Each reply is learned after the prompt that it would be served with. The longest must come first.

    So a turn gets its own sequence if the template writes it differently once the chat has moved on.
    """
    if prompter.config.chat_format == "plain":
        yield from (_alone(prompter, sample) for sample in conversation)
        return
    texts: dict[str, list[tuple[Sample, WrittenReply]]] = defaultdict(list)
    for sample in conversation:
        reply = write_reply(prompter, sample)
        texts[next((text for text in texts if text.startswith(reply.text)), reply.text)].append(
            (sample, reply)
        )

    for text, replies in texts.items():
        (ids, offsets), learned = prompter.vocabulary.encode(text), set[int]()
        for sample, reply in replies:
            generated = tokens_between(offsets, reply.start, len(reply.text))
            marked = [place for span in reply.marked for place in tokens_between(offsets, *span)]
            as_served = marked or prompter.vocabulary.ends_alike(
                text[: reply.start], ids[: generated[0]], offsets
            )
            if as_served and generated[0] <= prompter.max_tokens:
                limit = generated[0] + prompter.max_answer_tokens
                learned.update(place for place in marked or generated if 0 < place < limit)
            else:
                yield _alone(prompter, sample)
        if learned:
            yield Example(ids[: max(learned) + 1], sorted(learned))


def _alone(prompter: Prompter, sample: Sample) -> Example:
    """A reply that is cut has no end-of-turn token, so the expert does not learn to stop there."""
    prompt, reply = (
        prompter.question(sample).ids,
        reply_tokens(prompter, sample)[: prompter.max_answer_tokens],
    )
    return Example(prompt + reply, list(range(len(prompt), len(prompt) + len(reply))))


def own_parts(whole: Sequence[Example], size: int, max_tokens: int) -> Iterator[list[Example]]:
    """This member's share of a batch, in passes of up to `size` examples and about `max_tokens` tokens."""
    common = shared_length(min(e.ids for e in whole), max(e.ids for e in whole))  # each computes it once
    batch = [whole[place] for place in TEAM.get().share([len(e.ids) - common + 1 for e in whole])]
    if 0 < len(batch) <= size and sum(len(example.ids) for example in batch) <= max_tokens:
        yield list(batch)
        return
    for part in batches_by_prefix([example.ids for example in batch], max_tokens, size):
        yield [batch[index] for index in part]
