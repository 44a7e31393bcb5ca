"""From data files, a YAML file or a preset's name, and `--set` overrides, to a config."""

import json
import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import yaml

from flows.config import StudyConfig, TrainConfig
from router_core.data.locations import name_of, on_hub
from router_core.errors import InputError, suggest

PRESETS = Path(__file__).parent / "presets"


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where plain YAML silently drops the first value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}")
        return super().construct_mapping(node, deep)


def is_config(files: Sequence[str]) -> bool:
    """Whether a command was given a YAML file or a preset, in place of data files."""
    found = [
        file
        for file in files
        if file.lower().endswith((".yaml", ".yml")) or (file in _presets() and not Path(file).exists())
    ]
    if found and len(files) > 1:
        raise InputError(
            f"{found[0]} is a config, which lists its own `sources`. Give no other file with it."
        )
    return bool(found)


def load_config(
    config: str | os.PathLike[str],
    overrides: Sequence[str] = (),
    *,
    model: str | None = None,
    name: str | None = None,
    **reading: Any,
) -> StudyConfig:
    """Read a config file or a preset. `overrides` are `dotted.key=value`, with the value in YAML.

    `model` and `reading` replace the file's values, as in `train_config`. `name` is for a file without one.
    """
    presets = _presets()
    path = Path(config) if Path(config).is_file() else presets.get(os.fspath(config))
    if path is None:
        raise InputError(
            f"{os.fspath(config)!r} is neither a config file nor a preset ({', '.join(presets)})."
        )
    try:
        values = _yaml(path.read_bytes())
        if not isinstance(values, dict):
            raise InputError("a config is a mapping, with at least `backbone` and `sources`.")
        if "layer" in values and "layers" not in values:
            values["layers"] = values.pop("layer")
        # The paper preset names data files that the user has written, in the current folder.
        _anchor_paths(values, Path.cwd() if path == presets["paper"] else path.parent)
        if model:
            overrides = [f"backbone.model={json.dumps(model, ensure_ascii=False)}", *overrides]
        if isinstance(sources := values.get("sources"), list):  # validation reports any other shape
            _add_reading([source for source in sources if isinstance(source, dict)], reading)
        return StudyConfig.parse(with_overrides({"name": name or path.stem, **values}, overrides))
    except InputError as error:
        raise InputError(f"{os.fspath(config)}: {error}") from None


def train_config(
    files: Sequence[str],
    model: str | None = None,
    overrides: Sequence[str] = (),
    *,
    name: str = "train",
    **reading: Any,
) -> TrainConfig:
    """The config that `funnel-router train` runs, on data files or on one YAML file.

    `reading` has source settings that apply to all files. In its `columns`, the key `FILE:FIELD` maps a field
    for that file only.
    """
    if is_config(files):
        return TrainConfig.parse(load_config(files[0], overrides, model=model, name=name, **reading))
    if not model:
        raise InputError("Name the base model with --model.")
    stems = [name_of(file) for file in files]
    names = [stem if stems.count(stem) == 1 else f"{stem}-{number}" for number, stem in enumerate(stems, 1)]
    sources = [{"name": n, "path": file} for n, file in zip(names, files, strict=True)]
    _add_reading(sources, reading)
    values = {"name": name, "backbone": {"model": model}, "sources": sources}
    return TrainConfig.parse(with_overrides(values, overrides))


def _presets() -> dict[str, Path]:
    return {preset.stem: preset for preset in sorted(PRESETS.glob("*.yaml"))}


def _add_reading(sources: list[dict[str, Any]], reading: dict[str, Any]) -> None:
    for source in sources:
        source.update({key: value for key, value in reading.items() if key != "columns"})
    # A mapping for one file wins over one for all.
    for key, mapped in sorted((reading.get("columns") or {}).items(), key=lambda entry: ":" in entry[0]):
        file, _, field = key.rpartition(":")
        named = [source for source in sources if not file or file in _names(source)]
        if not named:
            known = [name for source in sources for name in _names(source)[:1]]
            raise InputError(f"--column {key} names no file. {suggest(file, known)}")
        for source in named:
            source["columns"] = {**(source.get("columns") or {}), field: mapped}


def _names(source: dict[str, Any]) -> list[str]:
    path = str(source.get("path") or "")
    return [*filter(None, [path, Path(path).name, source.get("name")])]


def with_overrides(values: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    for override in overrides:
        _override(values, override)
    _anchor_paths(values, Path.cwd())
    return values


def _yaml(text: str | bytes) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"not valid YAML: {' '.join(str(error).split())}") from None


def _override(values: dict[str, Any], override: str) -> None:
    dotted, equals, text = override.partition("=")
    if not (dotted and equals):
        raise InputError(f"--set {override} must look like dotted.key=value.")
    section: Any = values
    *parents, last = ["layers"] if dotted == "layer" else dotted.split(".")
    for part in parents:
        place = _place(section, part, dotted)
        section = section.setdefault(place, {}) if isinstance(section, dict) else section[place]
    section[_place(section, last, dotted)] = _yaml(text)


def _place(section: Any, part: str, dotted: str) -> str | int:
    if isinstance(section, dict):
        return part
    if isinstance(section, list) and part.isdecimal() and int(part) < len(section):
        return int(part)
    raise InputError(f"--set {dotted}: there is no {part!r} to set. A list's items are numbered from 0.")


def _anchor_paths(values: dict[str, Any], folder: Path) -> None:
    """Make relative paths absolute. A value of the wrong type is left for validation to report."""
    sources = values.get("sources")
    for source in sources if isinstance(sources, list) else ():
        if isinstance(source, dict) and isinstance(path := source.get("path"), str) and "://" not in path:
            hosted = on_hub(path, folder)
            source["path"] = (
                f"hf://datasets/{path}" if hosted else str((folder / Path(path).expanduser()).absolute())
            )
    tagger = values.get("tagger")
    if isinstance(tagger, dict) and isinstance(taxonomy := tagger.get("taxonomy"), str):
        tagger["taxonomy"] = str((folder / Path(taxonomy).expanduser()).absolute())
    for section in map(values.get, ("backbone", "encoder", "judge", "tagger", "endpoint")):
        if isinstance(section, dict) and isinstance(model := section.get("model"), str) and model:
            local = folder / Path(model).expanduser()
            if local.is_dir() and not section.get("url"):  # behind a URL, the model's name is not a path
                section["model"] = str(local.absolute())
    for section, key in (
        (values, "scorer"),
        (values, "representations"),
        (values.get("experts"), "representations"),
        (values.get("partition"), "method"),
    ):
        if isinstance(section, dict) and key in section:
            section[key] = _anchor_code(section[key], folder)
    vllm = values.get("vllm")
    if isinstance(vllm, dict) and isinstance(executable := vllm.get("executable"), str) and "/" in executable:
        vllm["executable"] = str((folder / Path(executable).expanduser()).absolute())


def _anchor_code(value: Any, folder: Path) -> Any:
    """Make the path in `FILE.py:function` absolute, or in each item of a list."""
    if isinstance(value, list):
        return [_anchor_code(item, folder) for item in value]
    file, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
    return f"{(folder / Path(file).expanduser()).absolute()}:{name}" if file.endswith(".py") else value
