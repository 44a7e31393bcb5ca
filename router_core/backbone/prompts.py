"""Turn samples into token ids. Routing, training and generation all use the same prompt, if it fits."""

import sys
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple, TypeVar

from router_core.backbone.architecture import Architecture
from router_core.backbone.config import BackboneConfig
from router_core.backbone.template import ChatTemplate, Template, Tools
from router_core.backbone.tokenizing import PLACEHOLDER, Vocabulary, tokens_between
from router_core.data.chats import Turn
from router_core.data.follow_ups import earlier_turns, leading_turn, turn_shares
from router_core.data.reasoning import split_reasoning
from router_core.data.sample import Sample
from router_core.errors import InputError

_DEFAULT_CHAT = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt }}"
)
_ENCODER_TEXT = "{{ cls_token }}{{ messages | map(attribute='content') | join(' ') }}{{ sep_token }}"

Text = TypeVar("Text", str, list[int])


class UserTurn(NamedTuple):
    span: slice
    text: str
    spelling: Sequence[str] = ()
    """The characters of each token in `span`. They lack what was cut from the `text`."""


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    span: slice
    """The tokens to pool."""
    text: str
    """The text of the last user turn."""
    lost: int = 0
    """The number of tokens that did not fit."""
    cut: bool = False
    """Whether tokens had to be cut, because dropping old turns was not enough."""
    dropped: int = 0
    """The number of old turns that did not fit."""
    earlier: tuple[UserTurn, ...] = ()
    """The user's earlier turns that routing reads, oldest first."""
    spelling: Sequence[str] = field(default=(), compare=False)
    """The characters of each token."""

    @property
    def turns(self) -> list[UserTurn]:
        """All that routing reads."""
        turns = [*self.earlier, UserTurn(self.span, self.text)]
        return [turn._replace(spelling=self.spelling[turn.span]) for turn in turns]

    def keeping(self, places: Sequence[int]) -> "Prompt":
        """With only the tokens at these places. The caller must move the spans."""
        ids, spelling = [self.ids[n] for n in places], [self.spelling[n] for n in places]
        return replace(self, ids=ids, spelling=spelling, cut=len(ids) < len(self.ids))

    def by_turn(self) -> "list[Prompt]":
        """A prompt for each of `turns`. That of an earlier turn ends with it."""
        return [*(Prompt(self.ids[: span.stop], span, text) for span, text, _ in self.earlier), self]

    def deciding(self) -> "list[tuple[Prompt, float]]":
        """The turns that decide a training sample's route, with their shares. None for a first turn."""
        turns = self.by_turn() if self.earlier else []
        return [(turns[index], share) for index, share in turn_shares([t.text for t in turns]).items()]


class Prompter:
    """Renders samples with a backbone's chat template."""

    def __init__(
        self, config: BackboneConfig, architecture: Architecture, template: Template | None = None
    ) -> None:
        self.config, self.architecture, self.vocabulary = config, architecture, Vocabulary(config)
        self.tokenizer, self.encode_text = self.vocabulary.tokenizer, self.vocabulary.encode_text
        default = _DEFAULT_CHAT if architecture.causal else _ENCODER_TEXT
        self.template: Template = template or self.tokenizer.chat_template or default
        self.tokenizer.chat_template = self.template
        self.chats = ChatTemplate(self.vocabulary, config)

        self.context = room = architecture.context
        self.max_answer_tokens = min(config.answer_limit, room // 2)
        self.max_tokens = min(
            config.prompt_limit, room - self.max_answer_tokens if architecture.causal else room
        )
        self.end_of_turn = self.chats.end_of_turn
        if architecture.causal and self.end_of_turn is None:
            raise InputError(
                f"{config.model!r} has no token that ends a reply. "
                "Name one as eos_token in its tokenizer_config.json."
            )
        self.stops = list(dict.fromkeys([self.end_of_turn, *architecture.eos_ids]))

    def question(self, sample: Sample) -> Prompt:
        return self.chat(sample.history, sample.user_turn, sample.tools, sample.tool_turns)

    def routed(
        self, sample: Sample, turns: int, limit: int | None = None, history: list[Turn] | None = None
    ) -> Prompt:
        """The prompt that the router reads, with up to `turns` of the user's turns.

        It is `question`, unless that would drop some of those turns. Then the long turns are cut instead.
        Give the whole `history` if the sample's own lacks its oldest exchanges.
        """
        history, most = history or sample.history, limit or self.max_tokens
        rest = sample.user_turn, sample.tools, sample.tool_turns
        fitting = self.chat(sample.history, *rest, most, turns)
        places = earlier_turns(history, sample.user_turn, turns) if self.config.span == "user" else []
        texts = [history[place]["content"] for place in places]
        if texts == [turn.text for turn in fitting.earlier]:
            return fitting
        brief = self.chat(_brief_exchanges(history, places, 2 * most), *rest, sys.maxsize, turns)
        leading = leading_turn([turn.text for turn in brief.turns])
        kept, spans = _shorten_evenly([*range(len(brief.ids))], [t.span for t in brief.turns], leading, most)
        if len(brief.earlier) < len(texts) or any(span.start == span.stop for span in spans):
            return fitting
        return replace(
            brief.keeping(kept), span=spans[-1], cut=True, earlier=tuple(map(UserTurn, spans, texts))
        )

    def chat(
        self,
        history: list[Turn],
        text: str,
        tools: Tools,
        tool_turns: Sequence[Turn] = (),
        limit: int | None = None,
        turns: int = 1,
    ) -> Prompt:
        """Build the prompt for generation. If it is too long, the oldest turns are dropped first.

        The `limit` is in tokens. Default: that of training. Routing reads up to `turns` of the user's turns.
        """
        most = limit or self.max_tokens
        # Drop whole exchanges, because many templates require the first turn to be the user's.
        user_turns = [index for index, turn in enumerate(history) if index and turn["role"] == "user"]
        starts = [0, *user_turns, len(history)] if history else [0]

        @cache
        def encoded(start: int) -> Prompt:
            kept = [turn for index, turn in enumerate(history) if index >= start or turn["role"] == "system"]
            wanted = earlier_turns(kept, text, turns) if self.config.span == "user" else []
            escape = self.vocabulary.escape
            ids, spelling, turn, spans = self._encode(
                wanted, self.escaped(kept), escape(text), self.escaped(tool_turns), escape(tools)
            )
            earlier = tuple(UserTurn(span, kept[place]["content"]) for place, span in spans.items())
            return Prompt(ids, turn, text, earlier=earlier, spelling=spelling)

        def fits(start: int) -> bool:
            return len(encoded(start).ids) <= most

        start = 0 if fits(0) else starts[bisect_left(starts[:-1], True, key=fits)]
        prompt = self._truncate(encoded(start), bool(tool_turns), most)  # only if no earlier turn is left
        dropped = sum(turn["role"] != "system" for turn in history[:start])
        return replace(prompt, lost=len(encoded(0).ids) - len(prompt.ids), dropped=dropped)

    def escaped(self, turns: Sequence[Turn]) -> list[Turn]:
        """A prompt's turns, ready for the template.

        Clients send earlier replies back with their thinking between tags. Once those are escaped, the
        template cannot find it there, so it moves to its own key.
        """
        if self.vocabulary.is_marker("</think>"):
            turns = [*map(_with_thinking_apart, turns)]
        return self.vocabulary.escape([*turns])

    def answer(self, sample: Sample) -> Prompt:
        """The answer alone, templated like a question. The `paper` and `encoder_free` recipes use it."""
        return self.chat([], sample.answer, [])

    def pooled_tokens(self, sample: Sample, turns: int = 1) -> tuple[int, int]:
        """The number of pooled tokens in the question and a chat's deciding turns, and in the answer."""
        question, answer = self.routed(sample, turns), self.answer(sample)
        pooled = [question, *(turn for turn, _ in question.deciding())]
        return sum(len(turn.ids[turn.span]) for turn in pooled), len(answer.ids[answer.span])

    def text(self, reply: Sequence[int]) -> str:
        """Decode generated tokens, up to the first stop token."""
        return self.vocabulary.decode(list(takewhile(lambda token: token not in self.stops, reply)))

    def _encode(
        self, wanted: list[int], history: list[Turn], text: str, tool_turns: list[Turn], tools: Tools
    ) -> tuple[list[int], list[str], slice, dict[int, slice]]:
        """Template and tokenize an escaped chat.

        Returns the ids, their spelling, and the positions of `text` and of the history's `wanted` turns.
        """

        def render(turns: list[Turn]) -> str:
            return self.chats.render([*turns, *tool_turns], tools).text

        asked, frame = ([*history, {"role": "user", "content": content}] for content in (text, PLACEHOLDER))
        rendered, framed = render(asked), render(frame)
        head, _, tail = framed.rpartition(PLACEHOLDER)
        stop = len(rendered) - len(tail)
        # Mistral's template lists the tools before every user turn that equals the last one.
        start = len(head) if rendered.startswith(head) else stop - len(text)
        ids, offsets = self.vocabulary.encode(rendered)
        turn, spelling = tokens_between(offsets, start, stop), self.vocabulary.spelling(rendered, offsets)
        if not turn:  # a tokenizer may drop a whole text, such as a single zero-width space
            return ids, spelling, slice(0, len(ids)), {}
        located = _locate_turns(asked, rendered, render) if wanted else {}
        found = {place: tokens_between(offsets, *located[place]) for place in wanted if located}
        spans = {place: slice(own[0], own[-1] + 1) for place, own in found.items() if own}
        return ids, spelling, slice(turn[0], turn[-1] + 1), spans

    def _truncate(self, whole: Prompt, has_tool_turns: bool, most: int) -> Prompt:
        """Truncate to `most` tokens. Text around the user's turn is cut first, down to half the budget."""
        places, turn = [*range(len(whole.ids))], whole.span
        head, body, tail = places[: turn.start], places[turn], places[turn.stop :]
        if has_tool_turns:
            tail = _keep_ends(tail, max(most - turn.stop, most // 2))
        room = most - len(tail)
        if room < 2:
            name = "backbone.max_tokens" if most == self.max_tokens else "The limit on a prompt's tokens"
            raise InputError(f"{name} is {most}, which the chat template alone fills. Increase it.")
        head = _keep_ends(head, max(room - len(body), room // 2))
        body = _keep_ends(body, room - len(head))
        kept = head + body + tail
        span = slice(len(head), len(head) + len(body)) if self.config.span == "user" else slice(0, len(kept))
        return replace(whole.keeping(kept), span=span)


def _with_thinking_apart(turn: Turn) -> Turn:
    if turn["role"] != "assistant" or "reasoning_content" in turn or "</think>" not in turn["content"]:
        return turn
    thinking, text = split_reasoning(turn["content"])
    return turn | {"content": text} | ({"reasoning_content": thinking} if thinking else {})


def _locate_turns(
    turns: Sequence[Turn], rendered: str, render: Callable[[list[Turn]], str]
) -> dict[int, tuple[int, int]]:
    """The characters of each user turn in `rendered`, by its place. Empty if the template rewrites them.

    The chat is rendered again with marks around those turns, because other turns may quote their text.
    """
    places = [place for place, turn in enumerate(turns) if turn["role"] == "user" and turn["content"].strip()]
    marked = [*turns]
    for place in places:
        whole = turns[place]["content"]
        text = whole.strip()  # a template may trim it
        marked[place] = turns[place] | {
            "content": whole.replace(text, f"{PLACEHOLDER}{text}{PLACEHOLDER}", 1)
        }
    pieces = render(marked).split(PLACEHOLDER)
    if len(pieces) != 2 * len(places) + 1 or "".join(pieces) != rendered:
        return {}
    ends = list(accumulate(map(len, pieces)))
    return dict(zip(places, zip(ends[::2], ends[1::2], strict=False), strict=True))


def _brief_exchanges(history: Sequence[Turn], places: Sequence[int], characters: int) -> list[Turn]:
    """The system turns, and the user turns at `places`, each with the last text that answered it."""
    kept: list[Turn] = []
    wanted = False
    for place, turn in enumerate(history):
        wanted = place in places if turn["role"] == "user" else wanted
        if turn["role"] == "system":
            kept.append(turn)
        elif wanted and turn["role"] != "tool" and turn["content"].strip():
            if turn["role"] == "assistant" and kept[-1]["role"] == "assistant":
                kept.pop()
            kept.append({"role": turn["role"], "content": _keep_ends(turn["content"].strip(), characters)})
    return kept


def _shorten_evenly(
    places: list[int], spans: Sequence[slice], leading: int, most: int
) -> tuple[list[int], list[slice]]:
    """Cut the middle out of the longest stretches, in and between the `spans`, down to `most` tokens.

    The last span may keep up to half of them, and the one at index `leading` a third. The new spans are
    empty if `most` is too small for all. What precedes the first span, such as a system prompt, is cut to
    whole quarters of `most`. So it stays the same while a chat grows, and a prefix cache can hold it.
    """
    edges = [0, *(edge for span in spans for edge in (span.start, span.stop)), len(places)]
    stretches = [places[start:stop] for start, stop in pairwise(edges)]

    def sizes(cap: int) -> list[int]:
        caps = [*[cap] * (len(stretches) - 2), max(cap, most // 2), cap]
        caps[2 * leading + 1] = max(caps[2 * leading + 1], most // 3)
        return [min(len(stretch), own) for stretch, own in zip(stretches, caps, strict=True)]

    kept = sizes(bisect_left(range(most + 1), True, key=lambda cap: sum(sizes(cap)) > most) - 1)
    if 0 < most // 4 < kept[0] < len(stretches[0]):
        kept[0] -= kept[0] % (most // 4)
    ends = list(accumulate(kept))
    shortened = [token for pair in zip(stretches, kept, strict=True) for token in _keep_ends(*pair)]
    return shortened, [slice(*pair) for pair in zip(ends[::2], ends[1::2], strict=False)]


def _keep_ends(whole: Text, count: int) -> Text:
    """Cut the middle to keep `count` items: a question starts with its subject and ends with the request."""
    return whole if len(whole) <= count else whole[: count // 2] + whole[len(whole) - (count - count // 2) :]
