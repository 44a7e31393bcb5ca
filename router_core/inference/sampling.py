"""Choose the next token. The options apply in vLLM's order, so that all engines agree."""

import torch
from torch import Tensor

from router_core.errors import EngineError
from router_core.inference.request import LOWEST_LOGPROB, GenerationRequest, Logprobs

_GREEDY_BELOW = 1e-5  # a temperature


class Sampler:
    def __init__(self, job: GenerationRequest) -> None:
        self._options, self._prompt = job.sampling, job.prompt.ids
        self._matcher = job.grammar.start() if job.grammar else None
        self._generator = torch.Generator()
        seed = job.sampling.seed
        self._generator.manual_seed(self._generator.seed() if seed is None else seed)

    def __call__(self, logits: Tensor, generated: list[int]) -> int:
        token = self._draw(self._adjusted(self._allowed(logits), generated))
        if self._matcher and not self._matcher.consume_token(token):
            raise EngineError(f"The schema could not be followed: {self._matcher.get_error()[:300]}")
        return token

    def logprobs(self, logits: Tensor, token: int) -> list[Logprobs]:
        """The model's own, before any penalty, temperature or schema. Empty unless they were asked for."""
        if self._options.logprobs is None:
            return []
        values = logits.log_softmax(dim=0).clamp(min=LOWEST_LOGPROB)
        top = values.topk(self._options.logprobs)
        best = dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))
        return [Logprobs(token, float(values[token]), best)]

    def _allowed(self, logits: Tensor) -> Tensor:
        if self._matcher is None:
            return logits
        # One byte per token of the tokenizer. A model often has more logits than that.
        allowed = self._matcher.compute_logit_bias()[: len(logits)].ljust(len(logits), b"\0")
        return logits.masked_fill(torch.frombuffer(bytearray(allowed), dtype=torch.uint8) == 0, -torch.inf)

    def _adjusted(self, logits: Tensor, generated: list[int]) -> Tensor:
        options = self._options
        if bias := {t: value for t, value in (options.logit_bias or {}).items() if t < len(logits)}:
            logits = logits.index_add(0, torch.tensor([*bias]), torch.tensor([*map(float, bias.values())]))
        if (penalty := options.repetition_penalty) != 1:
            seen = torch.tensor(self._prompt + generated).bincount(minlength=len(logits)) > 0
            logits = torch.where(logits > 0, logits / penalty, logits * penalty).where(seen, logits)
        if generated and (options.frequency_penalty or options.presence_penalty):
            counts = torch.tensor(generated).bincount(minlength=len(logits))
            logits = logits - options.frequency_penalty * counts - options.presence_penalty * (counts > 0)
        return logits

    def _draw(self, logits: Tensor) -> int:
        options = self._options
        if options.temperature < _GREEDY_BELOW:
            return int(logits.argmax())
        probabilities, tokens = (logits / options.temperature).softmax(dim=0).sort(descending=True)
        if options.min_p or options.top_k:
            kept = probabilities[probabilities >= options.min_p * probabilities[0]][: options.top_k or None]
            probabilities = kept / kept.sum()
        nucleus = probabilities[: int((probabilities.cumsum(dim=0) < options.top_p).sum()) + 1]
        return int(tokens[torch.multinomial(nucleus, 1, generator=self._generator)])
