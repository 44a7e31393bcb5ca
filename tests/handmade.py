"""A bundle for any tiny model, without a study, and long chats that check its caches."""

from concurrent.futures import ThreadPoolExecutor

import torch
from safetensors.torch import save
from serving import chat, reference_reply
from tiny import DEMO_ROWS, backbone_of

from router_core import Router, Sample
from router_core.backbone.states import read_states
from router_core.backbone.tokens import TokenBatch
from router_core.bundle.draft import Draft, DraftExpert
from router_core.bundle.identity import pin
from router_core.bundle.manifest import Prompting, Routing
from router_core.bundle.publishing import publish
from router_core.experts.config import LoraSettings
from router_core.experts.training import AdapterSpec, train_adapter
from router_core.partition.head import NoveltyVectors, RoutingHead
from router_core.pooling.pooler import Pooler
from router_core.pooling.poolers import find_pooler

SYSTEM = [{"role": "system", "content": " ".join(row["question"] for row in DEMO_ROWS[0:45:5])}]


def handmade_bundle(model, folder, history=(), pooler="attention"):
    """It is in `folder / "out"`, and sends its six samples to c0 and c1 in turn."""
    backbone = backbone_of(model, max_tokens=400, max_answer_tokens=100)
    samples = [Sample(row["question"], row["answer"], history=[*history]) for row in DEMO_ROWS[::161]]
    experts = [DraftExpert("c0", "x", folder / "a"), DraftExpert("c1", "x", folder / "b")]
    for expert, rank, first_block in zip(experts, (4, 12), (3, 1), strict=True):
        settings = LoraSettings(rank=rank, learning_rate=0.03)
        train_adapter(
            backbone, AdapterSpec(samples, [], settings, first_block, steps=2, seed=0), expert.adapter
        )
    texts = read_states(
        backbone,
        [backbone.prompter.question(sample) for sample in samples],
        [0],
        attention=pooler == "attention",
    )[0]
    vectors = Pooler(find_pooler(pooler))(TokenBatch.of(texts))
    general = NoveltyVectors.average(TokenBatch.of(texts))
    head = RoutingHead.fit(vectors, torch.eye(2)[torch.arange(6) % 2], general, general, 0)
    routing = Routing(
        representation=pooler,
        layer=0,
        encoder=None,
        head="neighbors",
        clusters=["c0", "c1"],
        fallback="base",
    )
    files = {"head.safetensors": save(head.tensors())}
    limits = backbone.config.model_dump(include={"span", "max_tokens", "max_answer_tokens"})
    prompting = Prompting(template=backbone.prompter.template, **limits)
    draft = Draft(pin(backbone.config), prompting, routing, None, files, experts)
    return samples, publish(draft, folder / "out").manifest


def long_chats(samples):
    """First turns, each sample's follow-up, and changes of topic, all after one long system prompt."""
    first = [[*SYSTEM, *chat(sample.question)] for sample in samples]
    reply = {"role": "assistant", "content": "Of course. Is there anything else?"}
    return [
        *first,
        *([*opening, reply, *chat("And?")] for opening in first),
        *([*opening, reply, *chat(samples[number - 1].question)] for number, opening in enumerate(first)),
    ]


def replay(client, bundle, chats, clients=1):
    """Check each route and reply against passes without any cache. Returns their shares of cached tokens."""

    def one(messages):
        return client.chat.completions.create(model="auto", messages=messages, max_tokens=6)

    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(one, chats))
    routes = Router.load(bundle).route(chats)
    assert {"c0", "c1"} <= {route.expert_id for route in routes}
    for messages, reply, route in zip(chats, replies, routes, strict=True):
        assert reply.route["expert_id"] == route.expert_id
        assert abs(reply.route["confidence"] - route.confidence) < 1e-2
        assert reply.choices[0].message.content == reference_reply(bundle, route.expert_id, messages, 6)
    return [reply.usage.prompt_tokens_details.cached_tokens / reply.usage.prompt_tokens for reply in replies]
