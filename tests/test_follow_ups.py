"""A chat is routed by its topic, and by the same rule everywhere."""

import json
from pathlib import Path

import pytest
from serving import chat
from studies import rows, served_config
from templates import TEMPLATES, prompter_with
from tiny import DEMO_ROWS, write_jsonl

from flows.config import StudyConfig
from flows.export import export
from flows.planning.plan import plan_study
from flows.study import study
from router_core import InputError, Router, Sample
from router_core.bundle.folder import Bundle
from router_core.data.follow_ups import earlier_turns, turn_shares

CASES = json.loads((Path(__file__).parent / "cases" / "follow_ups.json").read_text(encoding="utf-8"))
RAIN, TRAIN = "Will it rain in Porto on Friday?", "Book me a train to Paris for tomorrow."
REPRESENTATIONS = ["attention", "funnel", "encoder"]
FOLLOW_UPS = {"en": "And then?", "de": "Und dann?", "es": "¿Y luego?", "fr": "Et puis ?", "zh": "然后呢"}


def history(*questions, answer="Done."):
    return [turn for text in questions for turn in (*chat(text), {"role": "assistant", "content": answer})]


def leading(*texts, familiarity=()):
    return next(iter(turn_shares(texts, familiarity)))


@pytest.mark.parametrize(
    ("opening", "follow_up", "other"),
    [
        (RAIN, "And on Saturday?", TRAIN),
        ("明天北京会下雨吗", "后天呢", "帮我订一张去上海的火车票"),
        ("Будет ли завтра дождь в Казани?", "А в среду?", "Закажи мне билет на поезд до Сочи"),
        ("क्या कल दिल्ली में बारिश होगी?", "और परसों?", "मुंबई के लिए ट्रेन का टिकट बुक करो"),
    ],
)
def test_a_follow_up_leaves_the_lead_and_a_new_question_takes_it(opening, follow_up, other):
    assert leading(opening, follow_up) == 0
    assert leading(opening, follow_up, other) == 2
    assert leading(opening, other, follow_up) == 1
    assert leading(*[opening] * 20, other) == 20
    assert leading(opening * 50, other) == 1


def test_a_short_turn_leads_if_it_is_known_to_state_a_topic():
    assert leading(RAIN, "Play jazz", familiarity=[1, 0.3]) == 0
    assert leading(RAIN, "Play jazz", familiarity=[1, 1.2]) == 1


def test_the_opening_is_read_however_many_follow_ups_come_after_it():
    turns = history(RAIN, *["Again."] * 30)
    assert earlier_turns(turns, "Again.", 4) == [0, 58, 60]
    assert earlier_turns(turns, TRAIN, 4) == [56, 58, 60]
    assert earlier_turns(turns, "Again.", 2) == [0]
    assert earlier_turns(turns, "Again.", 1) == earlier_turns([], RAIN, 8) == []


@pytest.mark.parametrize("template", TEMPLATES)
def test_earlier_turns_are_found_even_where_others_quote_them(template, tmp_path):
    prompter, texts = prompter_with(template, tmp_path), ["user", "  Say <|end|> twice. ", "user", "user"]
    quoting = [{"role": "system", "content": "user"}, *history(*texts[:-1], answer="".join(texts))]
    tools = [{"type": "function", "function": {"name": "user"}}]
    prompt = prompter.routed(Sample(texts[-1], "", history=quoting, tools=tools), turns=8)
    assert prompt.ids == prompter.chat(quoting, texts[-1], tools).ids
    assert [turn.text for turn in prompt.turns] == texts
    assert [prompter.text(prompt.ids[turn.span]).strip() for turn in prompt.turns] == [*map(str.strip, texts)]
    for place, turn in zip((1, 3, 5), prompt.earlier, strict=True):  # each is followed by its reply
        between = prompter.vocabulary.decode(prompt.ids[turn.span.stop :]).partition(
            quoting[place + 1]["content"].strip()
        )
        assert between[1] and "user" not in between[0]


def test_long_turns_are_cut_for_the_router_instead_of_dropping_the_opening(tmp_path):
    prompter = prompter_with("qwen2.5", tmp_path, max_tokens=200)
    turns = [{"role": "system", "content": "Be kind. " * 200}, *history(RAIN, "Why?", answer="Well. " * 300)]
    sample = Sample("And on Saturday?", "", history=turns)
    prompt = prompter.routed(sample, turns=8)
    assert 190 < len(prompt.ids) <= 200
    assert [prompter.text(prompt.ids[turn.span]) for turn in prompt.turns] == [RAIN, "Why?", sample.question]
    assert prompter.routed(sample, turns=1) == prompter.question(sample)
    assert not prompter.question(sample).earlier


def test_the_routers_copy_of_a_growing_chat_continues_that_of_the_turn_before(tmp_path):
    prompter = prompter_with("qwen2.5", tmp_path, max_tokens=800)
    system = [{"role": "system", "content": " ".join(f"Rule {number}." for number in range(400))}]
    texts = [RAIN, "Why?", "And then?"]
    second, third = (
        prompter.routed(Sample(texts[turn], "", history=[*system, *history(*texts[:turn])]), turns=8)
        for turn in (1, 2)
    )
    assert third.ids[: len(second.ids)] == second.ids
    assert second.turns[0].span.start == 600


@pytest.mark.parametrize("representation", ["average", "funnel", "encoder"])
def test_a_bundle_of_single_questions_keeps_the_expert_of_an_opening(bundle, tiny, tmp_path, representation):
    folder = tmp_path / "bundle" if representation == "funnel" else bundle(representation)
    if representation == "funnel":  # n-grams that learn a random encoder's targets take "And?" for a topic
        experts = {"recipe": "independent", "steps": 1, "baselines": []}
        config = served_config(tiny) | {"representations": ["funnel"], "experts": experts}
        study(StudyConfig.parse(config), str(tmp_path / "workspace"))
        export(folder, str(tmp_path / "workspace"))
    whole, last_turn = Router.load(folder), Router.load(folder, turns=1)
    openings = [row["question"] for row in DEMO_ROWS[::23] if len(row["question"].encode()) > 30]
    chats = [[*history(opening), *chat("And?")] for opening in openings]
    first = [route.expert for route in whole.route(openings)]

    def kept(router):
        return sum(r.expert == expert for r, expert in zip(router.route(chats), first, strict=True)) / len(
            chats
        )

    assert len(set(first)) > 2
    assert kept(whole) > 0.95 > 0.6 > kept(last_turn)


def test_each_short_follow_up_of_the_cases_leaves_the_lead_to_its_opening():
    short = [(opening, text) for opening, _, texts in CASES for text in texts if len(text) < len(opening)]
    assert [leading(*pair) for pair in short] == [0] * 15


def test_route_takes_chats_and_a_number_of_turns(bundle, cli):
    router, messages = Router.load(bundle()), [*history(RAIN), *chat("And?")]
    as_lines = json.dumps(messages), json.dumps({"messages": messages, "tools": None})
    for flags, own in (((), router), (("--route-turns", 1), Router.load(bundle(), turns=1))):
        found = [
            json.loads(line) for line in cli("route", bundle(), "--chats", *flags, *as_lines).splitlines()
        ]
        (route,) = own.route([messages])
        assert [(line["expert"], line["confidence"]) for line in found] == [
            (route.expert, route.confidence)
        ] * 2
    for bad, error in (
        (RAIN, "must be JSON"),
        ("3", "list of messages"),
        ('{"tools": 1}', "list of objects"),
        (json.dumps({"messages": messages, "tools": [{"name": "\ud800"}]}), "surrogate"),
    ):
        with pytest.raises(InputError, match=error):
            cli("route", bundle(), "--chats", bad)


def test_turns_that_could_not_be_used_are_refused(bundle, tiny):
    config = served_config(tiny)
    config["backbone"]["span"] = "all"
    assert StudyConfig.parse(config).turns == 1
    with pytest.raises(InputError, match=r"routing\.turns needs"):
        StudyConfig.parse(config | {"routing": {"turns": 4}})
    with pytest.raises(InputError, match="1 or more"):
        Router.load(bundle(), turns=0)


@pytest.fixture(scope="module")
def chats_config(tmp_path_factory, tiny):
    """Each chat has an opening, a follow-up, another topic and a follow-up. Some overflow the prompt."""
    chats = []
    for number, (first, second) in enumerate(zip(DEMO_ROWS[::9], DEMO_ROWS[255::9], strict=False)):
        follow_up, answer = FOLLOW_UPS.get(first["language"], "And?"), "Done. " * (1 if number % 5 else 30)
        chats.append(
            {"messages": history(first["question"], follow_up, second["question"], "Why?", answer=answer)}
        )
    config = served_config(tiny)
    config["sources"] = [{"path": str(write_jsonl(tmp_path_factory.mktemp("chats") / "chats.jsonl", chats))}]
    config["backbone"] |= {"max_tokens": 160, "shard_mb": 0.5}
    config["funnel"] |= {"ngrams": True, "epochs": 1}
    # With a trunk the study would route varied copies of the training rows, and the tests compare all rows.
    config["experts"] = {"recipe": "independent", "steps": 1, "learning_rate": 0.02, "baselines": []}
    return config | {
        "partition": {"k": [2], "reducer": "none", "min_rows": 2},
        "representations": REPRESENTATIONS,
    }


@pytest.fixture(scope="module")
def chats_study(chats_config, tmp_path_factory):
    workspace = tmp_path_factory.mktemp("workspace")
    study(StudyConfig.parse(chats_config), str(workspace))
    return workspace


@pytest.mark.parametrize("representation", REPRESENTATIONS)
def test_sql_route_and_generate_agree_on_chats(chats_study, chats_config, representation, tmp_path):
    export(tmp_path / "bundle", str(chats_study), representation=representation)
    found = rows(
        chats_study,
        f"""SELECT sample_id, if(fallback, 'base', 'c' || cluster) AS expert, confidence FROM routes
            WHERE representation = '{representation}'""",
    )
    by_id = {row.sample_id: row for row in plan_study(StudyConfig.parse(chats_config), None).samples.rows}
    samples, experts = [by_id[row["sample_id"]] for row in found], [row["expert"] for row in found]
    router = Router.load(tmp_path / "bundle")
    routes = router.route(samples)

    assert set(experts) == {"c0", "c1", "base"}
    assert [route.expert_id for route in routes] == experts
    assert [r.confidence for r in routes] == pytest.approx([row["confidence"] for row in found], abs=0.05)
    assert [reply.route.expert_id for reply in router.generate(samples[:80], max_new_tokens=1)] == experts[
        :80
    ]
    assert [r.expert_id for r in Router.load(tmp_path / "bundle", turns=1).route(samples)] != experts
    assert Bundle.open(tmp_path / "bundle").manifest.routing.trained_on_chats


def test_one_turn_gives_the_cache_keys_of_routing_by_the_last_turn(chats_config, tiny):
    def turns(config, **routing):
        return plan_study(StudyConfig.parse(config | {"routing": routing}), None).turns

    assert (turns(chats_config), turns(chats_config, turns=1), turns(served_config(tiny))) == (8, 1, 1)
