"""The Funnel's recipe with one ingredient left out at a time, on the validation split of a finished study.

python -m benchmarks.ablation WORKSPACE CONFIG [KEY=VALUE ...]
"""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.cluster import contingency_matrix

from flows.config_file import load_config
from flows.planning.plan import make_plan
from router_core.backbone.tokens import TokenBatch
from router_core.partition.clusters import cluster_points
from router_core.partition.reduce import reduce_vectors
from router_core.pooling.distillation import Scale
from router_core.pooling.folded import FoldedFunnel
from router_core.pooling.funnel_training import train_funnel
from router_core.pooling.targets import content_targets, labels_of
from storage.workspace import Workspace
from tasks.stages.pooling.encoder import EncodedVectors
from tasks.stages.pooling.states import States
from tasks.stages.pooling.targets import BackboneTargets, EncoderTargets


def main(location: str, config_file: str, *overrides: str) -> None:
    plan, workspace = make_plan(load_config(config_file, overrides), "partition"), Workspace.open(location)
    config, states = (
        plan.config,
        States(plan.samples, plan.config.backbone, plan.layers[0], plan.training.trunk()),
    )
    teacher = EncoderTargets(EncodedVectors(plan.samples, config.encoder))
    rows, shards = teacher.rows(workspace), states.load(workspace)
    ids, (languages, train) = [row.sample_id for row in rows], labels_of(rows)
    questions = {name: text for shard in shards.questions() for name, text in zip(*shard, strict=True)}
    held_out = [row for row in rows if row.split == "validation"]

    def variants() -> Iterator[tuple[str, np.ndarray, dict[str, Any]]]:
        sides = teacher.sides(workspace, rows)
        whole = content_targets(sides, languages, train)
        yield "distilled", whole, {}
        yield "no answers", content_targets(sides[:1], languages, train), {}
        yield "no language means", content_targets(sides, [None] * len(rows), train), {}
        yield "no neighbours", content_targets(sides, languages, train, neighbors=1), {}
        yield "no scaling", whole, {}
        yield "no dropout", whole, {"dropout": 0}
        if len(next(shards.pairs("train")).answer.states):  # stored only by a study with that recipe
            yield (
                "encoder_free",
                content_targets(BackboneTargets(states).sides(workspace, rows), languages, train),
                {},
            )

    for name, targets, changes in variants():
        by_id = dict(zip(ids, torch.from_numpy(targets), strict=True))
        funnel = config.funnel.model_copy(update=changes)
        unscaled = patch.object(
            Scale, "of", return_value=Scale(torch.zeros(shards.width), torch.ones(shards.width))
        )
        for seed in plan.seeds:
            with unscaled if name == "no scaling" else nullcontext():
                pool = FoldedFunnel(train_funnel(shards, by_id, funnel, seed, torch.device("cpu"))[0])
            vectors = torch.cat([pool(TokenBatch.of([questions[name]])) for name in ids]).numpy()
            points = reduce_vectors(vectors, train, config.partition.reductions()[0], seed)
            clusters = cluster_points(points, train, plan.ks[0], seed)[1][~train]
            counts = contingency_matrix(clusters, [row.topic for row in held_out])
            purity = counts.max(axis=1).sum() / len(held_out)
            ari = adjusted_rand_score(clusters, [row.language for row in held_out])
            print(f"{name} | seed {seed} | purity {purity:.3f} | ARI language {ari:.3f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
