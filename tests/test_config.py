import json
from types import SimpleNamespace

import pytest
import yaml
from prefect.utilities.schema_tools import validate
from studies import small_config

from flows.config import StudyConfig, TrainConfig, recorded_config
from flows.config_file import load_config, with_overrides
from flows.pipeline import pipeline
from flows.planning.plan import plan_study
from flows.study import study
from router_core import InputError
from router_core.experts.config import ExpertsConfig


@pytest.fixture
def config_file(tmp_path, tiny):
    path = tmp_path / "small.yaml"
    path.write_text(yaml.safe_dump(small_config(tmp_path, tiny("llama"))))
    return path


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("partition.k=best", "partition.k.0: Input should be a valid integer"),
        ("layerz=3", "unknown key 'layerz'. Did you mean 'layers'"),
        ("experts.step=3", "experts: unknown key 'step'. Did you mean 'steps'"),
        ("sources.0.columns.questoin=x", "sources.0.columns: .* Did you mean 'question'"),
        ("representations=[mean]", "representations.0: .*'average'.* not 'mean'"),
        ("funnel.width=10", "funnel.width: .*multiple of 4"),
        ("experts.representations=[average]", "representations has only"),
        ("sources.1.name=calls", "two are named 'calls'"),
        ("sources.1.name=overall", "Choose another `name`"),
        ("sources.2.limit=5", "no '2' to set"),
        ("layers", "must look like dotted.key=value"),
        ("layers=[4]", "layers has 4, but .* has 4 blocks"),
        ("layers=[3]", "no block for a plugin adapter"),
        ("sources.0.columns.answer=gold", "calls.jsonl: no column 'gold'"),
        ("sources.0.path=gone.jsonl", "gone.jsonl: cannot be read"),
        ("sources.0.path=memory://me:secret@host/a.jsonl", "^(?!.*secret).*no password"),
        ("compute.ray_address=auto", "compute.ray_address"),
        ("sources.0.path=nowhere://a.jsonl", "cannot be read"),
        ("partition.k=[3,500]", r"partition.k is 500, but .* only \d+ different questions"),
        ("backbone.model=./no/such/folder", "'./no/such/folder' is not a local folder"),
        ("backbone.model=HuggingFaceTB/no-such-model", "'HuggingFaceTB/no-such-model' is not a local folder"),
        ("backbone.device=cuda:99", "no device 'cuda:99'"),
        ("backbone.model={xlm_roberta}", "is an encoder.*--until partition"),
        ("backbone.model={t5}", "is not one stack of blocks"),
    ],
)
def test_a_bad_setting_gets_one_message_before_any_work(cli, config_file, tmp_path, tiny, setting, message):
    if "{" in setting:
        setting = "backbone.model=" + tiny(setting.partition("{")[2].rstrip("}"))
    with pytest.raises(InputError, match=message) as caught:
        cli("study", config_file, "--set", setting, "--workspace", tmp_path / "workspace")
    assert "\n" not in str(caught.value)
    assert not (tmp_path / "workspace").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2\n", "line 2 repeats the key 'seed'"),
        ("seed: [1\n", "not valid YAML"),
        ("", "a config is a mapping"),
        ("seed: 1\n", "backbone: Field required; sources: Field required"),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=f"bad.yaml: .*{message}"):
        load_config(tmp_path / "bad.yaml")


def test_paths_count_from_the_file_and_overrides_from_the_shell(tmp_path, monkeypatch):
    (tmp_path / "configs/model").mkdir(parents=True)
    (tmp_path / "configs/mine.yaml").write_text(
        "backbone: {model: model}\nsources: [{path: a.csv}, {path: b.csv}]"
    )
    monkeypatch.chdir(tmp_path)
    config = load_config(
        "configs/mine.yaml", ["sources.1.path=c.csv", "partition.k=4", "experts.learning_rate=2e-3"]
    )
    assert [(s.name, s.path) for s in config.sources] == [
        ("a", str(tmp_path / "configs/a.csv")),
        ("c", str(tmp_path / "c.csv")),
    ]
    assert config.backbone.model == str(tmp_path / "configs/model")
    assert (config.name, config.partition.k, config.experts.learning_rate) == ("mine", [4], 0.002)


def test_a_deployment_takes_one_value_for_a_list_as_a_config_file_does(config_file):
    def faults(**values):
        config = yaml.safe_load(config_file.read_text()) | values
        return validate({"config": config}, study.parameters.model_dump_for_openapi())

    assert not faults(seeds=1, layers=2, representations="funnel", partition={"k": 3, "reducer": "none"})
    assert not faults(seeds=[1], layers="auto", representations=["funnel"], partition={"k": [3, 4]})
    assert all(faults(representations=wrong) for wrong in ("fennel", ["fennel"], []))


def test_defaults_follow_the_model_and_the_data(config_file):
    unset = ["layers=null", "partition.k=null", "experts.steps=null", "experts.learning_rate=null"]
    plan = plan_study(load_config(config_file, unset), None)
    train = sum(row.split == "train" for row in plan.samples.rows)
    recorded = plan.recorded_config(pipeline(plan, decide=None).training)
    assert (recorded["layers"], recorded["partition"]["k"]) == ([1], [6])
    assert (
        2 * train / 6 / 8 < recorded["experts"]["steps"] == 20
        and recorded["experts"]["learning_rate"] == 2e-3
    )
    assert [ExpertsConfig().default_steps(rows, 8) for rows in (3200, 10**6)] == [100, 2000]
    assert [ExpertsConfig().lora(steps).learning_rate for steps in (1, 100, 2000)] == [2e-3, 4e-4, 2e-4]
    assert ExpertsConfig(learning_rate=1e-5).lora(20).learning_rate == 1e-5


def test_the_demo_preset_plans_on_varied_grouped_data():
    plan = plan_study(load_config("demo"), None)
    rows = plan.samples.rows
    assert len({row.topic for row in rows}) >= 4 and len({row.language for row in rows}) >= 4
    assert len({row.question for row in rows}) == len(rows)
    assert len({(row.group, row.answer, row.split) for row in rows}) == len(rows) / 5
    assert (plan.config.experts.representations, plan.config.experts.baselines) == (["funnel"], ["base"])
    assert len(plan.config.backbone.revision) == 40


def test_train_makes_more_branches_than_the_papers_k_where_the_rows_allow():
    def default_ks(kind, recipe):
        config = kind.parse(
            {"backbone": {"model": "m"}, "sources": [{"path": "a.csv"}], "experts": {"recipe": recipe}}
        )
        return [config.partition.ks(rows, config.presets.largest_k)[0] for rows in (100, 800, 1200, 10**6)]

    assert default_ks(TrainConfig, "shared") == [4, 8, 12, 16]
    assert default_ks(TrainConfig, "independent") == default_ks(StudyConfig, "shared") == [4, 8, 8, 8]


def test_a_pooler_that_reads_attention_needs_a_block_that_has_it(cli, config_file, tiny, tmp_path):
    settings = f"--set=backbone.model={tiny('mamba')}", "--set=representations=attention"
    with pytest.raises(InputError, match="reads attention weights, and block 1 has none"):
        cli("study", config_file, *settings, "--workspace", tmp_path / "workspace")
    assert not (tmp_path / "workspace").exists()


MINIMAL = {"backbone": {"model": "m"}, "sources": [{"path": "a.csv"}]}


@pytest.mark.parametrize(
    ("kind", "recipe", "expected"),
    [
        (TrainConfig, "shared", (1, ["none"], "head", "trunk", True, "single_adapter")),
        (TrainConfig, "independent", (1, ["none"], "head", "base", False, "multi_task_equal_compute")),
        (StudyConfig, "shared", (4, ["umap"], "centroid", "trunk", True, "single_adapter")),
        (StudyConfig, "independent", (4, ["umap"], "centroid", "base", False, "by_source")),
    ],
)
def test_the_presets_fill_in_what_was_not_given(kind, recipe, expected):
    config = kind.parse(MINIMAL | {"experts": {"recipe": recipe}}).resolve()
    routing = config.routing
    assert expected == (
        *(len(config.representations), config.partition.reducer, routing.method, routing.fallback),
        *(config.funnel.ngrams, config.experts.baselines[1]),
    )


def test_a_given_value_wins_over_a_preset_even_if_it_is_a_studys_default():
    given = StudyConfig.parse(MINIMAL | {"partition": {"reducer": "umap"}, "funnel": {"ngrams": False}})
    config = TrainConfig.parse(given).resolve()
    assert (config.partition.reducer, config.funnel.ngrams, config.routing.method) == (
        ["umap"],
        False,
        "head",
    )


@pytest.mark.parametrize("setting", ["split_rule=questions", "experts.names=labels", "funnel.restyle=0"])
def test_a_removed_setting_is_refused_but_a_record_that_names_it_opens(setting):
    values = with_overrides(StudyConfig.parse(MINIMAL).model_dump(mode="json"), [setting])
    with pytest.raises(InputError, match="unknown key"):
        StudyConfig.parse(values)
    assert recorded_config(values).backbone.model == "m"


def test_a_runs_printed_config_is_resolved_and_repeats_the_run(cli, shared, tmp_path):
    printed = cli("config", "--workspace", shared / "workspace")
    values = yaml.safe_load(printed)
    assert (values["routing"]["fallback"], values["funnel"]["ngrams"]) == ("trunk", True)
    assert values["backbone"]["revision"] and values["backbone"]["max_tokens"]
    (tmp_path / "again.yaml").write_text(printed)
    plan = cli("plan", tmp_path / "again.yaml", "--workspace", shared / "workspace", "--format=json")
    assert json.loads(plan)["adapters"][-1]["to build"] == 0


def test_one_key_is_not_sent_to_two_hosts(config_file, monkeypatch):
    urls = ["judge.url=http://127.0.0.1:1/v1", "tagger.url=http://localhost:1/v1"]
    monkeypatch.setenv("FUNNEL_ROUTER_ENDPOINT_KEY", "secret")
    with pytest.raises(InputError, match="both would get the key"):
        plan_study(load_config(config_file, urls), None)
    assert plan_study(load_config(config_file, [*urls, "tagger.key_variable=OTHER"]), None).train_rows


def test_a_deployment_does_not_take_a_missing_folder_for_a_hub_id(monkeypatch, tmp_path):
    monkeypatch.setattr("flows.planning.plan.deployment", SimpleNamespace(id="an id"))
    monkeypatch.setattr("router_core.data.source.download", lambda *_: pytest.fail("it went to the Hub"))
    with pytest.raises(InputError, match="There is no data at exports/chats"):
        plan_study(StudyConfig.parse(MINIMAL | {"sources": [{"path": "exports/chats"}]}), None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    with pytest.raises(InputError, match="There is no model at models/llama"):
        plan_study(StudyConfig.parse(MINIMAL | {"backbone": {"model": "models/llama"}}), None)


@pytest.mark.parametrize("funnel", ["distilled", "encoder_free", "paper"])
@pytest.mark.parametrize("experts", ["shared", "independent"])
@pytest.mark.parametrize("kind", [StudyConfig, TrainConfig])
def test_every_resolved_config_opens_again_from_its_record(kind, experts, funnel):
    config = kind.parse(MINIMAL | {"experts": {"recipe": experts}, "funnel": {"recipe": funnel}}).resolve()
    assert recorded_config(config.model_dump(mode="json")).resolve().model_dump() == config.model_dump()
