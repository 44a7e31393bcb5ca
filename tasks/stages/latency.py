"""Time the prefill with and without routing."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load

from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import release_backbone, shared_backbone
from router_core.bundle.draft import DraftExpert
from router_core.bundle.folder import Bundle
from router_core.bundle.manifest import Trunk
from router_core.bundle.publishing import publish
from router_core.engines import EngineOptions, start_service
from router_core.experts.adapters import new_adapter
from router_core.experts.config import LoraSettings
from router_core.inference.loaded import LoadedBundle
from router_core.latency.config import LatencyConfig
from router_core.latency.timing import Work, interleaved_timings, parts, prefills, prompt_of_length
from router_core.partition.reduce import fit_reduction
from router_core.pooling.config import EncoderConfig
from router_core.progress import progress
from router_core.vllm.config import VllmConfig
from router_core.vllm.gpus import leaving_room
from storage.tables import read_vectors, write_table
from storage.workspace import Workspace
from tasks.engine.step import Step
from tasks.stages.bundle import BundleRouter
from tasks.stages.partition.clusters import CENTROIDS
from tasks.stages.partition.head import FitHeadToClusters


@dataclass(frozen=True)
class Latency(Step):
    """One pooled representation's timings. `run_id` is in the key, since no timing should be reused."""

    stage = "latency"
    version = 1

    head: FitHeadToClusters
    encoder_head: FitHeadToClusters | None
    """If given, routing by the external encoder is timed too."""
    two_pass: bool
    """Whether to time routing in a separate forward pass too."""
    backbone: BackboneConfig
    encoder: EncoderConfig
    lora: LoraSettings
    config: LatencyConfig
    with_trunk: bool
    run_id: str
    vllm: VllmConfig = field(compare=False)

    @property
    def label(self) -> str:
        return f"latency {self.head.vectors.name}"

    def build(self, workspace: Workspace, out: Path) -> None:
        with workspace.scratch() as folder:
            self._save_adapter(folder / "adapter")
            release_backbone()
            write_table(out, "latency", asyncio.run(self._measure(workspace, folder)))

    def _save_adapter(self, folder: Path) -> None:
        """An adapter's cost depends on its shape alone, so an untrained one stands for every expert."""
        first_block = 0 if self.with_trunk else (self.head.vectors.layer or 0) + 1
        with new_adapter(shared_backbone(self.backbone), self.lora, first_block) as adapter:
            adapter.save_pretrained(str(folder), save_embedding_layers=False)

    async def _measure(self, workspace: Workspace, folder: Path) -> list[dict[str, Any]]:
        config, device, dtype = self.config, self.backbone.device, self.backbone.dtype
        heads = [self.head, *filter(None, [self.encoder_head])]
        bundles = (self._bundle(head, workspace, folder) for head in heads)
        cores = [LoadedBundle(bundle, None, device, dtype, generates=False) for bundle in bundles]
        questions = [sample.question for sample in self.head.samples.load(workspace)]
        prompts = [prompt_of_length(cores[0].backbone.prompter, questions, n) for n in config.prompt_tokens]
        rows = []

        async def record(work: Work, varying: str, **columns: Any) -> None:
            async for name, repeat, milliseconds in interleaved_timings(work, config.repeats):
                rows.append(
                    {
                        **columns,
                        varying: name,
                        "engine": config.engine,
                        "repeat": repeat,
                        "milliseconds": milliseconds,
                    }
                )
            bar.update()

        with progress(self.label, len(prompts) * (len(heads) + 1), "length") as bar:
            for head, core in zip(heads, cores, strict=True):
                nearest, name = _nearest_centroid(head, workspace), head.vectors.representation
                for prompt in prompts:
                    await record(
                        parts(core, prompt, nearest), "stage", method=name, prompt_tokens=len(prompt.ids)
                    )

            outside = {"two_pass": cores[0]} if self.two_pass else {}
            if self.encoder_head:
                outside["encoder"] = cores[1]
            on_vllm = config.engine == "vllm"
            options = EngineOptions(
                config.engine,
                None,
                None,
                "auto" if on_vllm else device,  # vLLM chooses its own
                dtype,
                max(config.prompt_tokens),
                leaving_room(self.vllm, cores[0].backbone.model.device, 0) if on_vllm else self.vllm,
                cache_mb=0,  # each prompt is timed many times
                vllm_routing="inside",
            )
            async with start_service(cores[0].bundle, options) as service:
                for prompt in prompts:
                    await record(
                        prefills(service, prompt, outside),
                        "method",
                        stage="prefill",
                        prompt_tokens=len(prompt.ids),
                    )
        return rows

    def _bundle(self, head: FitHeadToClusters, workspace: Workspace, folder: Path) -> Bundle:
        ids = [f"c{cluster}" for cluster in range(head.partition.k)]
        # The timed prompts are far from any data; falling back to the base model would skip the adapter.
        vectors = head.vectors
        router = BundleRouter(
            self.backbone,
            self.encoder,
            head.artifact(workspace),
            vectors.representation,
            vectors.layer,
            ids,
            ids[0],
            Trunk(expert=ids[0], first_branch_block=0) if self.with_trunk else None,
        )
        draft = router.draft([DraftExpert(name, "", folder / "adapter") for name in ids])
        return publish(draft, folder / head.key)


def _nearest_centroid(head: FitHeadToClusters, workspace: Workspace) -> Callable[[np.ndarray], object] | None:
    """The paper's way from a vector to a cluster. UMAP is never stored, so it is fitted again."""
    reduced = head.partition.reduced
    if reduced.config.reducer != "umap":
        return None
    train = head.samples.ids(workspace, "train")
    _, transform = fit_reduction(
        read_vectors(head.vectors.artifact(workspace), train), reduced.config, reduced.seed
    )
    with head.partition.artifact(workspace).open(CENTROIDS) as file:
        centroids = load(file.read())["centroids"]
    return lambda vector: np.linalg.norm(centroids - transform(vector), axis=1).argmin()
