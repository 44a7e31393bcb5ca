"""Choose the next token. The options apply in vLLM's order, so that all engines agree."""

from functools import partial

import torch
from torch import Tensor

from router_core.errors import EngineError, EngineRefusal
from router_core.inference.request import LOWEST_LOGPROB, GenerationRequest, Logprobs

_GREEDY_BELOW = 1e-5  # a temperature


class Sampler:
    def __init__(self, request: GenerationRequest) -> None:
        self._options, self._prompt = request.sampling, request.prompt.ids
        self._matcher = request.grammar.start() if request.grammar else None
        self._generator: torch.Generator | None = None

    def __call__(self, logits: Tensor, generated: list[int]) -> int:
        token = self._draw(self._adjusted(self._allowed(logits), generated))
        if self._matcher and not self._matcher.consume_token(token):
            raise EngineRefusal(f"The schema could not be followed: {self._matcher.get_error()[:300]}")
        return token

    def logprobs(self, logits: Tensor, token: int) -> list[Logprobs]:
        """The model's own, before any penalty, temperature or schema. Empty unless they were asked for."""
        if self._options.logprobs is None:
            return []
        values, best = logits.log_softmax(dim=0), {}
        if count := self._options.logprobs:
            top = values.topk(count)
            best = dict(zip(top.indices.tolist(), top.values.clamp(min=LOWEST_LOGPROB).tolist(), strict=True))
        return [Logprobs(token, max(float(values[token]), LOWEST_LOGPROB), best)]

    def _allowed(self, logits: Tensor) -> Tensor:
        if self._matcher is None:
            return logits
        # One byte per token of the tokenizer. A model often has more logits than that.
        allowed = self._matcher.compute_logit_bias()[: len(logits)].ljust(len(logits), b"\0")
        mask = torch.frombuffer(bytearray(allowed), dtype=torch.uint8).to(logits.device)
        return logits.masked_fill(mask == 0, -torch.inf)

    def _adjusted(self, logits: Tensor, generated: list[int]) -> Tensor:
        options, tensor = self._options, partial(torch.tensor, device=logits.device)
        if bias := {t: value for t, value in (options.logit_bias or {}).items() if t < len(logits)}:
            logits = logits.index_add(0, tensor([*bias]), tensor([*map(float, bias.values())]))
        if (penalty := options.repetition_penalty) != 1:
            seen = tensor(self._prompt + generated).bincount(minlength=len(logits)) > 0
            logits = torch.where(logits > 0, logits / penalty, logits * penalty).where(seen, logits)
        if generated and (options.frequency_penalty or options.presence_penalty):
            counts = tensor(generated).bincount(minlength=len(logits))
            logits = logits - options.frequency_penalty * counts - options.presence_penalty * (counts > 0)
        return logits

    def _draw(self, logits: Tensor) -> int:
        options = self._options
        if options.temperature < _GREEDY_BELOW:
            return int(logits.argmax())
        if self._generator is None:
            self._generator = torch.Generator(logits.device)
            self._generator.manual_seed(self._generator.seed() if options.seed is None else options.seed)
        weights = (logits / options.temperature).softmax(dim=0)
        if not weights.sum().isfinite():  # on a GPU, drawing from these would break every later request
            raise EngineError("The model gave no token a finite probability.")
        if options.min_p:
            weights = weights * (weights >= options.min_p * weights.max())
        if options.top_k:
            weights = weights * (weights >= weights.topk(options.top_k).values[-1])
        return _from_nucleus(weights, options.top_p, self._generator)


def _from_nucleus(weights: Tensor, top_p: float, generator: torch.Generator) -> int:
    """Draw by rejection, so that the vocabulary is never sorted.

    A token is in the nucleus if the likelier ones have less than `top_p` together. If it is not, neither is
    any less likely one, so only the likelier ones remain for the next draw.
    """
    limit = top_p * float(weights.sum())
    while True:
        # For one draw, torch would make a random number per token. For two, it searches the running sum.
        token = int(torch.multinomial(weights, 2, replacement=True, generator=generator)[0])
        if top_p >= 1:
            return token
        weights = weights * (weights > weights[token])
        if not 0 < float(weights.sum()) >= limit:
            return token
