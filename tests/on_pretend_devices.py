"""Extract, train, route and decode on the CPU, on one pretend device, and on two. Saves what each gave.

Usage: python on_pretend_devices.py MODEL BUNDLE OUT
"""

import os
import sys
import traceback
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from accelerate import dispatch_model
from pretend import FIRST, SECOND, pretending
from tiny import DEMO_ROWS, DEPTH

from router_core import Router, Sample
from router_core.backbone.attention import Attention
from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import load_backbone
from router_core.backbone.resolve import resolve_model
from router_core.backbone.states import read_states
from router_core.bundle.folder import Bundle
from router_core.experts.config import LoraSettings
from router_core.experts.training import AdapterSpec, Branching, train_adapter
from router_core.inference.loaded import LoadedBundle
from router_core.pooling.fitting import fit_funnel

ROWS = [Sample(question=row["question"], answer=row["answer"]) for row in DEMO_ROWS[::60]]
MAPS = {
    "cpu": "cpu",
    "one": FIRST,
    "two": {
        **dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], str(FIRST)),
        **dict.fromkeys(
            [*(f"model.layers.{n}" for n in range(1, DEPTH)), "model.norm", "lm_head"], str(SECOND)
        ),
    },
}
# Inputs go to the first device, as with numbered GPUs. Among names, accelerate would choose by their hashes.
DISPATCH = partial(dispatch_model, main_device=str(FIRST))


def extraction(backbone, **_):
    prompts = [backbone.prompter.question(row) for row in ROWS[:3]]
    found = read_states(backbone, prompts, [0, 2], attention=True)
    return [backbone.packs, *([text.states, text.received] for texts in found.values() for text in texts)]


def training(backbone, folder, **_):
    settings = LoraSettings(batch_size=2, learning_rate=0.01)
    with patch("router_core.experts.training.save_adapter", _save):
        trunk = train_adapter(backbone, AdapterSpec(ROWS, ROWS[:2], settings, 0, 2, 0), folder / "trunk")
        settings = settings.model_copy(update={"gradient_checkpointing": True})
        spec = AdapterSpec(ROWS, ROWS[:2], settings, 2, 2, 0, Branching(folder / "trunk"), keep_best=True)
        return [trunk.curves, train_adapter(backbone, spec, folder / "branch").curves]


def _save(adapter, folder):
    """safetensors reads a tensor's memory, and a pretend one has none."""
    weights = {name: weight.cpu() for name, weight in adapter.state_dict().items()}
    adapter.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)


def funnel(model, **_):
    recipes = ("encoder_free", "paper")
    fitted = (fit_funnel(ROWS, model, layer=1, recipe=recipe, width=8, epochs=1) for recipe in recipes)
    return [torch.from_numpy(own.transform(ROWS[:2])) for own in fitted]


def routing(router, **_):
    return [[route.expert_id, route.distance] for route in router.route(ROWS[:4])]


def decoding(router, **_):
    long = " ".join(row.question for row in ROWS)[:260]  # the second time, it comes from the prefix cache
    replies = [
        *router.generate([*ROWS[:4], long], max_new_tokens=4),
        *router.generate(long, max_new_tokens=3),
    ]
    return [[reply.route.expert_id, reply.text, reply.logprob] for reply in replies]


def planted(backbone, **given):
    """The mistake of building a mask on the CPU."""
    visible = Attention._visible
    with patch.object(Attention, "_visible", lambda *arguments: visible(*arguments).cpu()):
        return extraction(backbone, **given)


def main(model, bundle, out):
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # only this thread pretends
    results = {}
    for name, device_map in MAPS.items():
        with (
            pretending(),
            patch("router_core.backbone.model.placement", return_value={"device_map": device_map}),
            patch("transformers.integrations.accelerate.dispatch_model", DISPATCH),
        ):
            backbone = load_backbone(resolve_model(BackboneConfig(model=model, max_answer_tokens=8)))
            router = Router(LoadedBundle(Bundle.open(bundle), cache_mb=1))
            given = {"model": model, "backbone": backbone, "router": router, "folder": Path(out) / name}
            results[name, "devices"] = sorted({str(weight.device) for weight in backbone.model.parameters()})
            for work in (extraction, training, funnel, routing, decoding, planted):
                try:
                    results[name, work.__name__] = work(**given)
                except Exception:
                    results[name, work.__name__] = traceback.format_exc()
    torch.save(results, Path(out) / "results")


if __name__ == "__main__":
    main(*sys.argv[1:])
