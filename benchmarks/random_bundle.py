"""A bundle as `train` writes it by default, with random weights: a trunk, K branches and their router."""

import random
from pathlib import Path
from string import ascii_lowercase

import numpy as np
import torch
from safetensors.numpy import save as save_arrays
from safetensors.torch import save

from benchmarks.routing_head import K, random_head
from router_core.backbone.model import Backbone
from router_core.bundle.draft import Draft, DraftExpert
from router_core.bundle.folder import Bundle
from router_core.bundle.identity import pin
from router_core.bundle.manifest import FINDER, HEAD, NGRAMS, Prompting, Routing, Trunk, pooler_file
from router_core.bundle.publishing import publish
from router_core.experts.adapters import new_adapter
from router_core.experts.config import LoraSettings
from router_core.experts.files import block_of
from router_core.pooling.config import FunnelConfig
from router_core.pooling.finder import VIEWS, Finder
from router_core.pooling.funnel import Funnel
from router_core.pooling.ngrams import Ngrams, _count

TRUNK, CLUSTERS = "trunk", [f"c{number}" for number in range(K)]
_TARGETS = 32


def random_text(words: int, seed: int) -> str:
    letters = random.Random(str(seed))
    return " ".join("".join(letters.choices(ascii_lowercase, k=3)) for _ in range(words))


def routing_layer(backbone: Backbone) -> int:
    return (backbone.architecture.depth - 1) // 2


def random_bundle(
    backbone: Backbone, settings: LoraSettings, voters: int, folder: Path, seed: int = 0
) -> Bundle:
    """`voters` is the number of training rows in the routing head."""
    torch.manual_seed(seed)
    layer, width = routing_layer(backbone), backbone.architecture.width
    experts = [DraftExpert(name, name, folder / name) for name in (TRUNK, *CLUSTERS)]
    with new_adapter(backbone, settings, 0) as adapter:
        for expert in experts:
            for name, weight in adapter.named_parameters():
                # A new adapter has no effect, so a fault in applying it would not show.
                if ".lora_B." in name and (expert.id == TRUNK or block_of(name) > layer):
                    torch.nn.init.normal_(weight, std=0.2 / settings.rank**0.5)
            adapter.save_pretrained(str(expert.adapter), save_embedding_layers=False)

    files = {
        HEAD: save(random_head(FunnelConfig().width, width, voters).tensors()),
        pooler_file("funnel"): save(Funnel(width, FunnelConfig().width).state_dict()),
        NGRAMS: save_arrays(vars(_random_ngrams(_TARGETS))),
        FINDER: Finder(
            torch.randn(width, VIEWS).numpy(), np.full(1, 0, np.float32), _random_ngrams(1)
        ).to_bytes(),
    }
    routing = Routing(
        representation="funnel",
        layer=layer,
        encoder=None,
        head="neighbors",
        clusters=CLUSTERS,
        fallback=TRUNK,
    )
    prompting = Prompting(
        template=backbone.prompter.template,
        span=backbone.config.span,
        max_tokens=backbone.config.prompt_limit,
        max_answer_tokens=backbone.config.answer_limit,
    )
    trunk, out = Trunk(expert=TRUNK, first_branch_block=layer + 1), folder / "bundle"
    return publish(Draft(pin(backbone.config), prompting, routing, trunk, files, experts), out, force=True)


def _random_ngrams(targets: int) -> Ngrams:
    """It knows the n-grams of `random_text`, because a known one takes longer than an unknown one."""
    known = [_count(random_text(250, seed))[0] for seed in range(100)]
    hashes, numbers = np.unique(np.concatenate(known)), np.random.default_rng(0)
    idf = np.append(np.ones(len(hashes)), 3).astype(np.float32)  # none of them is rare
    weight = numbers.normal(0, 0.1, (len(hashes), targets)).astype(np.float16)
    return Ngrams(hashes, idf, weight, np.ones(2, np.float32))
