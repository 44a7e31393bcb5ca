"""Write an assistant's turn as the model should generate it after its prompt."""

import re
from dataclasses import dataclass

from router_core.backbone.prompts import Prompter
from router_core.backbone.reshaping import without_reasoning
from router_core.data.sample import Sample

OPEN_THOUGHT = re.compile(r"<think>\s*\Z")


@dataclass(frozen=True)
class WrittenReply:
    text: str
    """The rendered chat, up to the end of the reply."""
    start: int
    """Where generation starts."""
    marked: tuple[tuple[int, int], ...] = ()
    """The characters that the template marks for training, if it has `generation` markers."""


def reply_tokens(prompter: Prompter, sample: Sample) -> list[int]:
    """The tokens that the model should generate, however many they are."""
    vocabulary = prompter.vocabulary
    if prompter.config.chat_format == "plain":
        return [*vocabulary.encode(vocabulary.escape(sample.reply))[0], prompter.end_of_turn]
    reply = write_reply(prompter, sample)
    return vocabulary.encode(reply.text[reply.start :])[0]


def write_reply(prompter: Prompter, sample: Sample) -> WrittenReply:
    *earlier, last = sample.turns
    escape = prompter.vocabulary.escape
    turns, tools = [*prompter.escaped(earlier), escape(last)], escape(sample.tools)
    prompt = prompter.chats.render(turns[:-1], tools).text
    whole, marked = prompter.chats.render(turns, tools, prompt=False)
    thought = turns[-1].get("reasoning_content", "").strip() if prompter.config.thinking else ""
    opened, reply = bool(OPEN_THOUGHT.search(prompt)), whole[len(prompt) :]

    if whole.startswith(prompt) and thought in reply and (not opened or "</think>" in reply):
        if own := tuple(span for span in marked if span[1] > len(prompt)):
            return WrittenReply(whole[: own[-1][1]], len(prompt), own)
    else:  # the template drops the thinking, or writes a finished chat differently from its prompt
        reply = prompter.chats.last_turn([*turns[:-1], without_reasoning(turns[-1])], tools)
        if opened or thought:
            opening = "" if opened else "<think>\n"
            reply = f"{opening}{thought}\n</think>\n\n{reply}"
    return WrittenReply(prompt + _up_to_stop(prompter, reply), len(prompt))


def _up_to_stop(prompter: Prompter, reply: str) -> str:
    ends = (end for token, end in prompter.vocabulary.controls(reply) if token in prompter.stops)
    if end := next(ends, None):
        return reply[:end]
    return reply + prompter.tokenizer.convert_ids_to_tokens(prompter.end_of_turn)
