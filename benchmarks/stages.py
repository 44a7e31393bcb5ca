"""The stages that load the backbone, run by the product's own code on rows of a known length."""

from collections import deque
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, repeat
from pathlib import Path
from statistics import median
from unittest.mock import patch

from safetensors.torch import load
from torch import Tensor

from benchmarks.random_bundle import CLUSTERS, TRUNK, random_text, routing_layer
from benchmarks.timing import timed
from router_core import footprint
from router_core.backbone.model import Backbone
from router_core.backbone.prompts import Prompt
from router_core.backbone.states import read_states
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import HEAD
from router_core.clock import now
from router_core.data.sample import Sample
from router_core.experts.adapters import branch_of, new_adapter, saved_adapter
from router_core.experts.config import LoraSettings
from router_core.experts.examples import to_examples
from router_core.experts.lower_states import LowerStates
from router_core.experts.training import training_steps
from router_core.inference.answering import answer_samples
from router_core.inference.generation import Generation
from router_core.inference.loaded import LoadedBundle
from router_core.inference.request import Delta, GenerationRequest, forced_route


def full_rows(backbone: Backbone, count: int) -> list[Sample]:
    """They are over both token limits, so each is cut to exactly those."""
    prompt, answer = backbone.prompter.max_tokens, backbone.prompter.max_answer_tokens
    return [Sample(random_text(prompt, row), random_text(answer, ~row)) for row in range(count)]


@dataclass(eq=False)
class FullReply(Generation):
    """It ignores stop tokens. If `logits` is a list, those of each step are added to it."""

    logits: list[Tensor] | None = None

    def draw(self, logits: Tensor, stops: Container[int]) -> Delta:
        if self.logits is not None:
            self.logits.append(logits.cpu())
        return super().draw(logits, ())


def serve(backbone: Backbone, bundle: Bundle, cache_mb: float = 0) -> LoadedBundle:
    """With the model that is already loaded: a second one may not fit. Decoding leaves hooks on it."""

    def copied(content: bytes) -> dict[str, Tensor]:
        """As onto a GPU. A CPU would use the file's bytes in place, where no measurement sees them."""
        return {name: tensor.clone() for name, tensor in load(content).items()}

    with (
        patch("router_core.inference.loaded.load_backbone", lambda *_, **__: backbone),
        patch("router_core.inference.selector.load", copied),
    ):
        return LoadedBundle(bundle, None, backbone.config.device, backbone.config.dtype, cache_mb=cache_mb)


def requests(bundle: Bundle, prompts: Sequence[Prompt], tokens: int) -> list[FullReply]:
    """Every other one is routed inside its prefill. The rest name the experts and the base model in turn."""
    names = [*bundle.names][::-1]
    routes = (
        forced_route(bundle, names[n // 2 % len(names)] if n % 2 else "auto") for n in range(len(prompts))
    )
    return [FullReply(GenerationRequest(p, tokens, route)) for p, route in zip(prompts, routes, strict=True)]


def decode(core: LoadedBundle, replies: Sequence[FullReply]) -> list[float]:
    """Admit requests as the server does. Returns the seconds of each step that reads no prompt."""
    waiting, running, seconds = deque(replies), list[Generation](), []
    while waiting or running:
        while waiting and core.has_room(running):
            running.append(waiting.popleft())
        decoding, started = all(reply.tokens for reply in running), now()
        deltas = core.step(running)
        seconds += [now() - started] * decoding
        running = [reply for reply, delta in zip(running, deltas, strict=True) if not delta.finish]
    return seconds


@dataclass(frozen=True)
class Stages:
    """Each method runs one stage, and returns the seconds that it names."""

    backbone: Backbone
    bundle: Bundle
    rows: Sequence[Sample]
    settings: LoraSettings = field(default_factory=LoraSettings)
    steps: int = 2
    """The optimiser has no state in the first, and a GPU loads its kernels. So it is not timed."""

    @property
    def prompts(self) -> list[Prompt]:
        return [self.backbone.prompter.question(row) for row in self.rows]

    @property
    def _trunk(self) -> Path:
        return self.bundle.adapter_folders()[TRUNK]

    def hidden_states(self, attention: bool = False) -> float:
        """For all rows."""
        prompts, layers = self.prompts, [routing_layer(self.backbone)]
        with saved_adapter(self.backbone, self._trunk):
            return timed(lambda: read_states(self.backbone, prompts, layers, attention=attention))[0]

    def states_with_attention(self) -> float:
        return self.hidden_states(attention=True)

    def trunk(self) -> float:
        """Per step."""
        with new_adapter(self.backbone, self.settings, 0):
            return self._train(None)

    def branch(self) -> float:
        """Per step, on rows whose lower states are cached."""
        first_block = routing_layer(self.backbone) + 1
        lower = LowerStates(self.backbone, first_block)
        exact = lower.is_exact()
        with branch_of(self.backbone, self._trunk, first_block):
            return self._train(lower if exact else None)

    def answers(self) -> float:
        """For all rows, in one batch."""
        with patch.object(self.backbone.prompter, "stops", ()):  # replies in full
            return timed(lambda: answer_samples(self.backbone, self._trunk, self.rows, len(self.rows)))[0]

    def serving(self) -> float:
        """Per decoding step, with one request for each row. Run it last: see `serve`."""
        replies = requests(self.bundle, self.prompts, self.backbone.prompter.max_answer_tokens)
        return median(decode(serve(self.backbone, self.bundle), replies))

    def estimates(self) -> tuple[int, dict[str, int]]:
        """As `plan` would make them: the bytes of the weights, and those above them by the method's name."""
        backbone, settings, rank = self.backbone, self.settings, self.settings.rank
        model = footprint.ModelSizes.of(backbone.config, on_cpu=backbone.model.device.type == "cpu")
        prompts, first_block = [prompt.ids for prompt in self.prompts], routing_layer(backbone) + 1
        tokens, answer = backbone.config.batch_tokens, backbone.prompter.max_answer_tokens
        batch = to_examples(backbone.prompter, self.rows[: settings.batch_size])
        step = model, batch, settings, tokens, settings.starts_with_checkpointing(backbone.config)
        return model.weights, {
            "hidden_states": footprint.hidden_states(model, prompts, tokens, rank),
            "states_with_attention": footprint.hidden_states(model, prompts, tokens, rank, attention=True),
            "trunk": footprint.training(*step),
            "branch": footprint.training(*step, first_block),
            "answers": footprint.answers(model, prompts, answer, tokens, rank, len(prompts)),
            "serving": footprint.serving(
                model,
                prompts,
                answer,
                tokens,
                rank=rank,
                experts=len(CLUSTERS),
                first_block=first_block,
                head_rows=len(load(self.bundle.read(HEAD))["points"]),
                cache_mb=0,
            ),
        }

    def _train(self, lower: LowerStates | None) -> float:
        batch = to_examples(self.backbone.prompter, self.rows[: self.settings.batch_size])
        steps = training_steps(self.backbone, repeat(batch), self.settings, self.steps, lower=lower)
        return median(end - start for start, end in pairwise([now() for _ in steps]))
