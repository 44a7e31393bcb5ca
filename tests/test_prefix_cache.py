import asyncio
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from handmade import SYSTEM, handmade_bundle, long_chats, replay
from serving import reference_reply, reference_text, routed_questions, served
from tiny import CAUSAL

from router_core import Router
from router_core.bundle.folder import Bundle
from router_core.engines import EngineOptions, start_service
from router_core.inference import slabs
from router_core.inference.chat import as_sample, split_chat
from router_core.inference.generation import Generation
from router_core.inference.loaded import LoadedBundle
from router_core.inference.prefix_cache import PAGE, PrefixCache
from router_core.inference.request import GenerationRequest, forced_route
from router_core.vllm.inside import Guesses

PAGE_MB = PAGE * (2 * 3 + 1) * 4 / 2**20


def parts_of(ids, owner=0):
    """Like keys and states, each token's values depend on the owner and on all tokens up to it."""
    sums = torch.tensor(ids).cumsum(0).float()[:, None] + owner
    return {"k": sums * torch.arange(6).view(1, 2, 1, 3), "states": -sums}


def test_the_cache_gives_back_only_what_the_same_owner_stored_for_the_same_tokens_and_salt():
    cache, draw, hits = PrefixCache(30 * PAGE_MB), random.Random(0), 0
    for _ in range(300):
        owner, salt = draw.choice([(0, ""), (1, ""), (0, "5")])
        ids = [token for _ in range(draw.randint(4, 9)) for token in [draw.randrange(2)] * 20]
        past, parts = cache.load(owner, ids, salt), parts_of(ids, owner + int(salt or 0))
        hits += bool(past.length)
        for name, part in past.parts.items():
            assert torch.equal(part, parts[name][..., : past.length, :])
        cache.store(owner, ids, salt, parts)
        assert cache.known(owner, ids, salt) == len(ids) // PAGE * PAGE and cache.bytes <= cache.budget
    assert 100 < hits < 290


def test_the_oldest_prompt_loses_its_end_first_and_one_that_is_too_long_keeps_its_start():
    cache, (old, new, huge) = (
        PrefixCache(14 * PAGE_MB),
        ([n] * PAGE * pages for n, pages in enumerate((8, 8, 20))),
    )
    for ids in (old, new):
        cache.store(0, ids, "", parts_of(ids))
    assert (cache.known(0, old, ""), cache.known(0, new, "")) == (6 * PAGE, 8 * PAGE)
    cache.store(0, huge, "", parts_of(huge))
    assert (cache.known(0, huge, ""), cache.known(0, new, "")) == (14 * PAGE, 0)


def test_a_guess_is_the_expert_of_the_longest_prefix_if_that_is_most_of_the_prompt():
    guesses, system = Guesses(), [0] * 128
    guesses.learn(system + [1] * 32, "", "c1")
    guesses.learn(system + [2] * 32, "", "c2")
    found = [
        guesses.guess(ids, "") for ids in (system + [1] * 50, system + [3] * 50, system + [3] * 200, [0] * 64)
    ]
    assert found == ["c1", "c2", None, None]
    assert guesses.guess(system + [1] * 50, "another") is None


@pytest.mark.parametrize("family", CAUSAL)
def test_every_family_routes_and_answers_from_a_warm_cache_as_without_one(tiny, tmp_path, family):
    chats, folder = long_chats(handmade_bundle(tiny(family), tmp_path, SYSTEM)[0])[::3], tmp_path / "out"
    core, reused = LoadedBundle(Bundle.open(folder), cache_mb=64), []
    for messages, route in zip(chats, Router.load(folder).route(chats), strict=True):
        prompt = core.backbone.prompter.routed(
            as_sample(split_chat(messages), []), core.bundle.manifest.routing.turns
        )
        generation = Generation(GenerationRequest(prompt, 4))
        while not core.step([generation])[0].finish:
            pass
        assert generation.route == replace(route, confidence=pytest.approx(route.confidence, abs=1e-3))
        assert core.backbone.prompter.text(generation.tokens) == reference_reply(
            folder, route.expert_id, messages, 4
        )
        reused.append(generation.cached_tokens > 128)
    assert not reused[0] and sum(reused) >= 3


@pytest.mark.parametrize("megabytes", [1, *(pytest.param(size, marks=pytest.mark.long) for size in (64, 0))])
def test_the_server_answers_alike_with_a_large_cache_a_full_one_and_none(tiny, tmp_path, megabytes):
    chats = long_chats(handmade_bundle(tiny("llama"), tmp_path, SYSTEM)[0])
    with served(tmp_path / "out", f"--cache-mb={megabytes}") as client:
        first, again = (replay(client, tmp_path / "out", chats, clients) for clients in (1, 6))
    assert first[0] == 0 and (min(again) > 0.9, any(first)) == (megabytes == 64, megabytes > 0)


def test_a_router_for_another_engine_has_only_its_lower_blocks_and_reads_only_new_tokens(tiny, tmp_path):
    chats = long_chats(handmade_bundle(tiny("llama"), tmp_path, SYSTEM)[0])
    core, read = LoadedBundle(Bundle.open(tmp_path / "out"), cache_mb=64, generates=False), []
    (block,) = core.backbone.blocks
    block.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].shape[1]))
    prompt = core.backbone.prompter.question(as_sample(split_chat(chats[0]), []))
    cold, warm = core.route_cached(prompt), core.route_cached(prompt)
    assert cold.expert_id == warm.expert_id == "c0"
    core.route_cached(prompt, "another salt")
    assert read == [len(prompt.ids), (len(prompt.ids) - 1) % PAGE + 1, len(prompt.ids)]


def test_the_lower_blocks_route_with_the_trunk(shared):
    core = LoadedBundle(Bundle.open(shared / "bundle"), generates=False)
    questions = routed_questions(shared / "workspace")
    prompts = [core.backbone.prompter.chat([], question, []) for question in questions]
    for routes in (core.route(prompts), map(core.route_cached, prompts)):
        assert [route.expert_id for route in routes] == list(questions.values())


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_replies_survive_moving_between_slabs_and_taking_over_a_row(tiny, tmp_path, monkeypatch, family):
    monkeypatch.setattr(slabs, "_SHORTEST", 8)
    monkeypatch.setattr(slabs, "_SLAB_TOKENS", 128)
    samples, folder = handmade_bundle(tiny(family), tmp_path)[0], tmp_path / "out"
    work = [
        (f"c{n % 2}", samples[n % 6].question, length)
        for n, length in enumerate([3, 130, 9, 40, 2, 70, 20, 5])
    ]

    async def run():
        async with start_service(Bundle.open(folder), EngineOptions()) as service:
            turns = asyncio.Semaphore(4)

            async def one(expert, question, length):
                request = GenerationRequest(
                    service.prompter.chat([], question, []), length, forced_route(service.bundle, expert)
                )
                async with turns:
                    return service.prompter.text(
                        [t async for d in service.engine.stream(request) for t in d.tokens]
                    )

            return await asyncio.gather(*(one(*own) for own in work))

    assert asyncio.run(run()) == [reference_text(folder, *own) for own in work]


def test_a_decoding_step_calls_attention_once_per_block_for_sequences_of_similar_length(tiny, tmp_path):
    samples = handmade_bundle(tiny("llama"), tmp_path)[0]
    core = LoadedBundle(Bundle.open(tmp_path / "out"))
    batch = [Generation(GenerationRequest(core.backbone.prompter.question(sample), 4)) for sample in samples]
    core.step(batch)
    with torch.profiler.profile() as profile:
        core.step(batch)
    assert Counter(event.name for event in profile.events())["aten::scaled_dot_product_attention"] == 4
