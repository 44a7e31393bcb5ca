import random
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from handmade import handmade_bundle
from serving import chat, reference_text, routed_questions
from studies import rows
from tiny import CAUSAL, DEMO_ROWS

from router_core import InputError, Router

REPRESENTATIONS = ["average", "attention", "funnel", "encoder"]


@pytest.fixture(scope="module")
def router(bundle):
    return Router.load(bundle())


@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_a_reloaded_bundle_routes_as_the_study_did(trained, bundle, representation):
    expected = rows(
        trained,
        f"""SELECT question, split, r.cluster, a.cluster AS own, fallback, confidence
            FROM routes r JOIN assignments a USING (partition_id, sample_id) JOIN samples USING (sample_id)
            WHERE r.representation = '{representation}'""",
    )
    assert all(row["cluster"] == row["own"] for row in expected if row["split"] == "train")
    expected = [row for row in expected if row["split"] != "train"]  # the study routes varied copies of those
    routes = Router.load(bundle(representation)).route([row["question"] for row in expected])
    assert [r.expert_id for r in routes] == [
        "trunk" if e["fallback"] else f"c{e['cluster']}" for e in expected
    ]
    assert [r.fallback for r in routes] == [row["fallback"] for row in expected]
    assert [r.confidence for r in routes] == pytest.approx([row["confidence"] for row in expected], abs=0.05)


def test_singly_batched_and_shuffled_prompts_get_the_same_experts(router):
    questions = [row["question"] for row in DEMO_ROWS[::19]][:50]
    shuffled = random.Random(0).sample(questions, 50)
    singly = {question: router.route(question)[0].expert for question in questions}
    assert len(set(singly.values())) > 2
    for batch in (questions, shuffled):
        assert [route.expert for route in router.route(batch)] == [singly[question] for question in batch]


@pytest.mark.parametrize("regime", ["plugin", "all_layers"])
@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_a_mixed_batch_equals_peft_and_the_answers_that_were_scored(trained, bundle, representation, regime):
    folder, questions = bundle(representation, regime), routed_questions(trained, representation)
    router = Router.load(folder)
    replies = router.generate(list(questions))
    assert [reply.route.expert_id for reply in replies] == list(questions.values())
    assert [reply.text for reply in replies] == [reference_text(folder, e, q) for q, e in questions.items()]

    scored = rows(
        trained,
        f"""SELECT question, expert, a.answer FROM answers a JOIN samples USING (sample_id)
            WHERE representation = '{representation}' AND regime = '{regime}'""",
    )
    replies = router.generate([row["question"] for row in scored])
    assert [(r.route.expert_id, r.text.strip()) for r in replies] == [
        (r["expert"], r["answer"]) for r in scored
    ]


@pytest.mark.parametrize("family", CAUSAL)
def test_every_family_routes_in_its_prefill_among_experts_of_different_shapes(tiny, tmp_path, family):
    samples, manifest = handmade_bundle(tiny(family), tmp_path)
    assert [(e.name, e.rank, e.layers) for e in manifest.experts] == [("x", 4, [3]), ("x-2", 12, [1, 2, 3])]

    replies = Router.load(tmp_path / "out").generate(samples, max_new_tokens=8)
    for number, (sample, reply) in enumerate(zip(samples, replies, strict=True)):
        assert reply.route.confidence > 0.9999  # its vector is the one that the study would have made
        assert reply.text == reference_text(tmp_path / "out", f"c{number % 2}", sample.question)


def test_each_block_runs_once_for_the_first_token_and_routing_stops_at_its_layer(trained, bundle):
    router, calls = Router.load(bundle()), Counter()
    for index, block in enumerate(router._core.backbone.blocks):
        block.register_forward_pre_hook(lambda *_, index=index: calls.update([index]))
    router.generate(list(routed_questions(trained)), max_new_tokens=1)
    assert calls == {0: 1, 1: 1, 2: 1, 3: 1}
    router.route("hello")
    assert calls == {0: 2, 1: 2, 2: 1, 3: 1}


def test_threads_and_a_failed_request_leave_output_and_routes_as_they_were(trained, bundle):
    router, questions = Router.load(bundle("funnel", "all_layers")), list(routed_questions(trained))
    routes, serial = router.route(questions), [router.generate(question)[0].text for question in questions]
    assert (
        len({router.generate(questions[0], expert=name)[0].text for name in [*router.experts, "base"]}) == 5
    )

    def fail(*_):
        raise MemoryError

    with router._core.backbone.blocks[3].register_forward_hook(fail), pytest.raises(MemoryError):
        router.generate(questions[0], expert="c1")
    assert router.route(questions) == routes  # no adapter is left on the blocks that routing reads
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda question: router.generate(question)[0].text, questions * 3)) == serial * 3


def test_routing_by_one_turn_reads_the_question_after_a_long_history(bundle):
    question, router = DEMO_ROWS[0]["question"], Router.load(bundle(), turns=1)
    history = [
        {"role": role, "content": "padding " * 200} for _ in range(300) for role in ("user", "assistant")
    ]
    assert router.route([history + chat(question)]) == router.route(question)


def test_sampling_follows_its_seed_and_its_nucleus(router):
    def say(**options):
        return router.generate("hello", temperature=1.5, **options)[0].text

    assert say(seed=1) == say(seed=1) != say(seed=2)
    assert say(top_p=0) == router.generate("hello")[0].text


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([""], {}, "needs a user message"),
        (chat("a chat, where a list of prompts belongs"), {}, "A prompt is a text, or a list"),
        ("hi", {"expert": "nobody"}, "no expert 'nobody'"),
        ("hi", {"max_new_tokens": 0}, "max_new_tokens"),
    ],
)
def test_bad_arguments_are_named(router, prompts, options, message):
    with pytest.raises(InputError, match=message):
        router.generate(prompts, **options)


def test_a_bundle_answers_without_the_training_stack(bundle):
    absent = ["umap", "numba", "prefect", "duckdb", "peft", "sentence_transformers", "pyarrow", "sklearn"]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); from router_core import Router; "
        "print(Router.load(sys.argv[1]).generate('hello')[0].route.expert)"
    )
    expert = subprocess.check_output([sys.executable, "-c", code, bundle()], text=True).strip()
    assert expert == Router.load(bundle()).route("hello")[0].expert
