"""Check a question, and prepare all that its answer needs. This blocks, so it runs in a thread.

A chat is fitted into the model's context without ever tokenizing much more than fits.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace

from router_core.backbone.prompts import Prompt, Prompter
from router_core.backbone.replies import OPEN_THOUGHT
from router_core.backbone.reshaping import Turn
from router_core.backbone.template import Tools
from router_core.engines import Service
from router_core.errors import InputError
from router_core.inference.chat import SplitChat, as_sample, split_chat
from router_core.inference.grammar import Grammar, Grammars
from router_core.inference.request import Engine, Route, forced_route
from router_core.inference.schema_trial import Trials
from router_core.serving.api_errors import ApiError, blaming, invalid
from router_core.serving.config import ServerOptions
from router_core.serving.question import Question
from router_core.serving.toolbox import CallFormat, Toolbox

_PIECE = 4096  # characters
_MARGIN = 1.1  # texts have a few more tokens alone, and in pieces, than inside their prompt


@dataclass(frozen=True)
class Prepared:
    """A question, with all that its answer needs."""

    question: Question
    prompt: Prompt
    routed_by: Prompt
    """The prompt as training would cut it for the router, which has never seen a longer one."""
    forced: Route | None
    max_tokens: int
    grammar: Grammar | None
    toolbox: Toolbox
    thinks: bool
    thought_is_open: bool

    @property
    def long(self) -> bool:
        return self.routed_by is not self.prompt

    @property
    def allows_prose(self) -> bool:
        return not (self.grammar or self.toolbox.must_call)

    async def route(self, engine: Engine) -> Route:
        return self.forced or await engine.route(self.routed_by, self.question.cache_salt)


class Preparer:
    def __init__(
        self, service: Service, prompter: Prompter, grammars: Grammars, options: ServerOptions
    ) -> None:
        self._service, self._prompter, self._grammars = service, prompter, grammars
        self._call_format = CallFormat.of(prompter)
        self._limit = min(options.max_prompt_tokens or service.context, service.context - 1)
        self._vocabulary_size = len(prompter.tokenizer)
        ending = prompter.vocabulary.decode(prompter.chat([], "?", []).ids)
        self._opens_thought = prompter.config.chat_format == "model" and bool(OPEN_THOUGHT.search(ending))

    def __call__(self, question: Question) -> Prepared:
        service, config = self._service, self._prompter.config
        try:
            forced = forced_route(service.bundle, question.model)
        except InputError as error:
            raise ApiError(404, "model_not_found", str(error), "model") from None
        if (token := max(question.sampling.logit_bias or [0])) >= self._vocabulary_size:
            raise invalid("logit_bias", f"The model has no token {token}.")
        if question.sampling.top_k >= self._vocabulary_size:
            question = replace(question, sampling=replace(question.sampling, top_k=0))

        wanted = min(question.max_tokens or service.max_reply_tokens, service.max_reply_tokens)
        with blaming(question.messages_field):
            prompt, routed_by = self._prompts(question, wanted)
        trials = Trials()
        toolbox = Toolbox(question.tools, question.tool_choice, self._grammars, trials, self._call_format)
        with blaming(question.schema_field):
            grammar = None if question.schema is None else self._grammars.compile(question.schema, trials)
        return Prepared(
            question,
            prompt,
            routed_by,
            forced,
            min(wanted, service.context - len(prompt.ids)),
            grammar,
            toolbox,
            thinks=self._opens_thought or bool(config.thinking),
            thought_is_open=self._opens_thought,
        )

    def _prompts(self, question: Question, reply_tokens: int) -> tuple[Prompt, Prompt]:
        prompter, limit, context = self._prompter, self._limit, self._service.context
        # A model that sees no tools does not try to call one.
        tools = [] if question.tool_choice.mode == "none" else question.tools
        whole = split_chat(question.messages, any_ending=True)
        roomy = min(limit, context - min(reply_tokens, context // 4)) if question.may_drop_turns else limit
        chat = _without_hopeless_turns(prompter, whole, tools, limit)
        turns = self._service.bundle.manifest.routing.turns
        prompt = _fitted(prompter, chat, tools, limit, roomy, turns) if chat else None
        if chat and prompt:
            prompt = replace(prompt, dropped=prompt.dropped + len(whole[0]) - len(chat[0]))
            if question.may_drop_turns or not prompt.dropped:
                if len(prompt.ids) <= prompter.max_tokens and (turns == 1 or not prompt.dropped):
                    return prompt, prompt
                most = min(prompter.max_tokens, limit)
                return prompt, prompter.routed(as_sample(chat, tools), turns, most, whole[0])
        advice = "Shorten it, or set truncation to auto." if prompt else "That is without its earlier turns."
        message = f"The prompt is longer than {limit} tokens. {advice}"
        raise ApiError(400, "context_length_exceeded", message, question.messages_field)


def _without_hopeless_turns(
    prompter: Prompter, chat: SplitChat, tools: Tools, limit: int
) -> SplitChat | None:
    """Leave out the old exchanges that certainly do not fit. None if the rest does not either."""
    history, question, later = chat
    system = [turn for turn in history if turn["role"] == "system"]
    listed = json.dumps(tools, ensure_ascii=False) if tools else ""
    room = _room_after(prompter, [question, listed, *map(_text, system + later)], int(_MARGIN * limit) + 16)
    if room < 0:
        return None
    start = len(history)
    for index, turn in reversed(list(enumerate(history))):
        if turn["role"] != "system" and (room := _room_after(prompter, [_text(turn)], room) - 1) < 0:
            kept = [turn for place, turn in enumerate(history) if place >= start or turn["role"] == "system"]
            return kept, question, later
        if turn["role"] == "user":
            start = index
    return chat


def _fitted(
    prompter: Prompter, chat: SplitChat, tools: Tools, limit: int, roomy: int, turns: int
) -> Prompt | None:
    """Old exchanges are dropped down to `roomy` tokens. The rest may have up to `limit`."""
    history, question, later = chat
    prompt = prompter.chat(history, question, tools, later, roomy, turns)
    if prompt.cut and roomy < limit:
        system = [turn for turn in history if turn["role"] == "system"]
        prompt = replace(prompter.chat(system, question, tools, later, limit), dropped=prompt.dropped)
    return None if prompt.cut else prompt


def _text(turn: Turn) -> str:
    arguments = (
        json.dumps(c["function"]["arguments"], ensure_ascii=False) for c in turn.get("tool_calls", ())
    )
    return "".join([turn["content"].strip(), *arguments])


def _room_after(prompter: Prompter, texts: Iterable[str], room: int) -> int:
    """Stops counting once the room is used up."""
    for piece in (text[start : start + _PIECE] for text in texts for start in range(0, len(text), _PIECE)):
        if (room := room - len(prompter.vocabulary.encode_text(piece))) < 0:
            break
    return room
