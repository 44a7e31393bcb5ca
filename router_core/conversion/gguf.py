"""Write the base model and the experts as GGUF, with llama.cpp's own converters, and Ollama's Modelfiles."""

import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from router_core.backbone.prompts import Prompter
from router_core.backbone.tokenizing import PLACEHOLDER
from router_core.bundle.folder import Bundle
from router_core.conversion.base import base_prompter, chosen_experts, copy_base, new_folder
from router_core.errors import InputError, require
from router_core.progress import progress

logger = logging.getLogger(__name__)

_CONVERTERS = ("convert_hf_to_gguf.py", "convert_lora_to_gguf.py")
_BASE = "base.gguf"  # no expert has the id `base`


def write_gguf(
    bundle: Bundle, out: Path, label: str | None, model: str | None, llama_cpp: str | None
) -> None:
    """In f16. An expert's file is named by its id."""
    experts, (of_model, of_adapter) = chosen_experts(bundle, label), _converters(llama_cpp)
    with (
        new_folder(out) as folder,
        TemporaryDirectory() as scratch,
        progress("gguf", len(experts) + 1, "file") as bar,
    ):
        prompter = base_prompter(bundle, model)
        (base := Path(scratch) / "base").mkdir()
        copy_base(prompter, base, with_weights=True)
        _convert(of_model, base, folder / _BASE)
        bar.update()
        for expert in experts:
            _convert(
                of_adapter, bundle.adapter_folders()[expert.id], folder / f"{expert.id}.gguf", "--base", base
            )
            name = "Modelfile" if len(experts) == 1 else f"Modelfile.{expert.id}"
            (folder / name).write_text(modelfile(prompter, f"{expert.id}.gguf"), encoding="utf-8")
            bar.update()
        bundle.check()  # the converter has read the files by itself
    logger.info(
        "Wrote %s and %s to %s.", _BASE, ", ".join(f"{own.id}.gguf ({own.name})" for own in experts), out
    )


def _converters(llama_cpp: str | None) -> list[str]:
    folder = llama_cpp and str(Path(llama_cpp).expanduser())
    found = [shutil.which(name, os.R_OK, folder) for name in _CONVERTERS]
    if not all(found):
        raise InputError(
            f"{' and '.join(_CONVERTERS)} are not {f'in {folder}' if folder else 'on the PATH'}. Run "
            "`git clone https://github.com/ggml-org/llama.cpp`, and pass --llama-cpp llama.cpp."
        )
    require("gguf", "llama.cpp's converter", "sentencepiece")
    return [*filter(None, found)]


def _convert(script: str, source: Path, target: Path, *flags: str | Path) -> None:
    command = [sys.executable, script, source, "--outfile", target, "--outtype", "f16", *flags]
    result = subprocess.run(
        command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
    )
    if result.returncode:
        raise InputError("\n".join([f"{Path(script).name} failed:", *result.stderr.splitlines()[-8:]]))


def modelfile(prompter: Prompter, adapter: str) -> str:
    """Ollama has its own language for templates. Ours is what the real one writes between a chat's texts."""

    def between(*roles: str) -> list[str]:
        text = prompter.chats.render([{"role": role, "content": PLACEHOLDER} for role in roles], []).text
        parts = text.removeprefix(bos).split(PLACEHOLDER)
        return [f"{{{{ {json.dumps(part, ensure_ascii=False)} }}}}" for part in parts]

    tokenizer = prompter.tokenizer
    bos = tokenizer.bos_token if tokenizer.encode("a")[0] == tokenizer.bos_token_id else ""  # Ollama adds it
    first, last = between("user")
    system, after_system, before_reply, after_reply, _ = between("system", "user", "assistant", "user")
    template = (
        '{{ $before := "" }}{{ range .Messages }}'
        f'{{{{ if eq .Role "system" }}}}{system}{{{{ else if eq .Role "assistant" }}}}{before_reply}'
        f'{{{{ else if eq $before "system" }}}}{after_system}{{{{ else if $before }}}}{after_reply}'
        f"{{{{ else }}}}{first}{{{{ end }}}}"
        f"{{{{ .Content }}}}{{{{ $before = .Role }}}}{{{{ end }}}}{last}"
    )
    stops = [f'PARAMETER stop "{token}"' for token in tokenizer.convert_ids_to_tokens(prompter.stops)]
    greedy = ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    return "\n".join(
        [f"FROM ./{_BASE}", f"ADAPTER ./{adapter}", f'TEMPLATE """{template}"""', *stops, *greedy, ""]
    )
