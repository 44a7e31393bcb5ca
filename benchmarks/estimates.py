"""The memory estimate for the work of `Stages`, as `plan` would make it."""

from safetensors.torch import load

from benchmarks.random_bundle import CLUSTERS, routing_layer
from benchmarks.stages import Stages
from router_core.bundle.manifest import HEAD
from router_core.experts.examples import to_examples
from router_core.footprint import stages as peaks
from router_core.footprint.sizes import ModelSizes


def estimates(stages: Stages) -> tuple[int, dict[str, int]]:
    """The bytes of the weights, and those above them by the name of the method of `Stages`."""
    backbone, settings = stages.backbone, stages.settings
    model = ModelSizes.of(backbone.config, on_cpu=backbone.model.device.type == "cpu")
    prompts, rank = [prompt.ids for prompt in stages.prompts], settings.rank
    tokens, answer = backbone.config.batch_tokens, backbone.prompter.max_answer_tokens
    batch, first_block = (
        to_examples(backbone.prompter, stages.rows[: settings.batch_size]),
        routing_layer(backbone) + 1,
    )
    step = model, [batch], settings, tokens, settings.starts_with_checkpointing(backbone.config)
    return model.weights, {
        "hidden_states": peaks.hidden_states(model, prompts, tokens, rank),
        "states_with_attention": peaks.hidden_states(model, prompts, tokens, rank, attention=True),
        "trunk": peaks.training(*step),
        "branch": peaks.training(*step, first_block, on_trunk=True),
        "answers": peaks.answers(model, prompts, len(prompts), answer, rank),
        "serving": peaks.serving(
            model,
            prompts,
            answer,
            tokens,
            rank=rank,
            experts=len(CLUSTERS),
            first_block=first_block,
            has_trunk=True,
            head_rows=len(load(stages.bundle.read(HEAD))["points"]),
            cache_mb=0,
        ),
    }
