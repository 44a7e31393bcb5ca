"""The deployments of prefect.yaml, and the forms that Prefect draws for them."""

from pathlib import Path

import pytest
import yaml
from prefect.flows import load_flow_from_entrypoint
from prefect.utilities.callables import parameter_schema
from prefect.utilities.schema_tools import ValidationError, validate

from flows.runtime.flow import checked

ROOT = Path(__file__).parents[1]
LISTED = yaml.safe_load((ROOT / "prefect.yaml").read_text())["deployments"]
FLOWS = [
    *dict.fromkeys(entry["entrypoint"] for entry in LISTED),
    "flows.adopt:adopt",
    "flows.extend:add_expert",
]


def schema_of(entrypoint):
    return parameter_schema(load_flow_from_entrypoint(entrypoint)).model_dump_for_openapi()


@pytest.mark.parametrize("entry", LISTED, ids=lambda entry: entry["name"])
def test_shipped_values_pass_the_form_also_with_every_default_filled_in(entry):
    flow, schema = load_flow_from_entrypoint(entry["entrypoint"]), schema_of(entry["entrypoint"])
    config = checked(flow.fn, entry["parameters"])["config"]
    filled = entry["parameters"] | {"config": config.model_dump(mode="json")}
    assert validate(entry["parameters"], schema) == validate(filled, schema) == []
    assert checked(flow.fn, filled)["config"].model_dump() == config.model_dump()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"partition": {"k": [0]}}, r"partition.k\[0\]'.* 0 is less than the minimum of 1$"),
        ({"partition": {"k": 0}}, "partition.k'.* 0 is less than the minimum of 1$"),
        ({"seeds": [1, -1]}, r"seeds\[1\]'.* -1 is less than the minimum of 0$"),
        ({"experts": {"steps": 0}}, "experts.steps'.* 0 is less than the minimum of 1$"),
        ({"experts": {"learning_rate": 0}}, "learning_rate'.* 0 is less than or equal to the minimum of 0$"),
        (
            {"backbone": {"model": "m", "max_cut_rows": 2}},
            "max_cut_rows'.* 2 is greater than the maximum of 1$",
        ),
    ],
)
def test_the_form_names_a_bad_value_and_its_limit(change, message):
    parameters = {"config": LISTED[0]["parameters"]["config"] | change}
    with pytest.raises(ValidationError, match=message):
        validate(parameters, schema_of("flows.study:study"), raise_on_error=True)


@pytest.mark.parametrize("entrypoint", FLOWS)
def test_each_field_has_help_and_choices_that_the_form_can_draw(entrypoint):
    schema = schema_of(entrypoint)
    for name, field in schema["properties"].items():
        assert field.get("description") or "$ref" in field, name  # a config shows its class's docstring
    for section in schema["definitions"].values():
        for name, field in section["properties"].items():
            assert field.get("description") or "$ref" in field, name
            choices = [*field.get("anyOf", ()), *field.get("oneOf", ())]
            assert len({choice["title"] for choice in choices if "type" in choice}) == len(choices), name
            # The V1 UI would refuse 0.002 in these.
            assert "number" not in [choice.get("type") for choice in (field, *field.get("anyOf", ()))], name


def test_the_data_and_the_model_come_first_and_enter_adds_nothing():
    def in_form(section):
        fields = schema_of("flows.train:train")["definitions"][section]["properties"]
        return sorted(fields, key=lambda name: fields[name].get("position", 0))

    assert in_form("TrainConfig")[:2] == ["sources", "backbone"]
    assert (in_form("SourceConfig")[0], in_form("BackboneConfig")[0]) == ("path", "model")
    typed = {"config": {"backbone": {"model": "m\n"}, "sources": [{"path": "a.csv\n"}]}, "out": "b\r\n"}
    found = checked(load_flow_from_entrypoint("flows.train:train").fn, typed)
    assert (found["config"].backbone.model, found["config"].sources[0].path, found["out"]) == (
        "m",
        "a.csv",
        "b",
    )


def test_names_are_distinct():
    assert len({entry["name"] for entry in LISTED}) == len(LISTED)
