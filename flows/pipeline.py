"""The pipeline, from samples to scores. `train`, `study`, `plan` and the others all start from here."""

from dataclasses import replace

from flows.planning.plan import Plan
from flows.planning.steps import Steps
from router_core.evaluation.selection import SINGLE_ADAPTER
from tasks.stages.evaluation.tags import tag_topics
from tasks.stages.experts.schedule import choose_schedule
from tasks.stages.experts.systems import train_baselines, train_experts
from tasks.stages.partition.choices import Decide, choose_k, choose_layer
from tasks.stages.partition.clusters import cluster, reduce_dimensions
from tasks.stages.partition.head import fit_heads
from tasks.stages.pooling.encoder import EncodedVectors
from tasks.stages.pooling.finder import train_finders
from tasks.stages.pooling.projected import distil_encoder
from tasks.stages.pooling.states import hidden_states
from tasks.stages.pooling.targets import training_targets
from tasks.stages.pooling.training import train_poolers
from tasks.stages.pooling.vectors import pool_states


def pipeline(plan: Plan, decide: Decide) -> Steps:
    """Describe the work as steps. Nothing is computed here, except by `decide`, for what the run chooses.

    `flows.runtime.building` builds the steps, and `flows.train` then makes a bundle from them.
    """
    config, samples, layers, ks = plan.config, plan.samples, plan.layers, plan.ks

    # One LoRA on all rows, which every expert continues. The paper's recipe has none.
    training = plan.training
    if training.trunk_k and not plan.given_trunk:
        training = choose_schedule(training, plan.validation_rows, plan.seconds, decide)
    trunk = plan.given_trunk or training.trunk

    # One vector per question, without the text around it. That of a chat mixes its latest turns.
    finders = train_finders(samples, config.backbone, trunk, layers)
    if plan.given_trunk:
        finders = dict.fromkeys(layers, plan.given_finder)
    states = hidden_states(samples, config.backbone, trunk, finders, config.funnel, plan.turns, plan.poolers)
    encoded = EncodedVectors(samples, config.encoder)
    targets = training_targets(states, encoded, config.funnel, plan.train_rows)
    trained = train_poolers(states, targets, plan.poolers, config.funnel, plan.seeds)
    chats = replace(encoded, turns=plan.turns)
    encoder = distil_encoder(chats, targets) if config.encoder.distilled else chats
    ngrams = bool(config.funnel.ngrams)
    vectors = pool_states(states, trained, encoder, config.representations, plan.seeds, ngrams)
    if config.layers == "auto":
        layers = choose_layer(vectors, targets, decide)

    # Clusters, and the head that routes a new prompt to one of them
    reduced = reduce_dimensions(vectors, layers, config.partition)
    if config.partition.k == "auto":
        ks = choose_k(reduced, config.routed, ks, config.partition, decide)
    partitions = cluster(reduced, ks, config.partition)
    heads = fit_heads(partitions, config.routing, plan.train_rows, config.has_trunk)

    # One LoRA per cluster, and the baselines to compare with
    training = replace(training, layers=layers, ks=ks)
    systems = []
    if plan.until is None:
        if not trunk and SINGLE_ADAPTER in config.experts.baselines:  # which then needs a trunk of its own
            training = choose_schedule(training, plan.validation_rows, plan.seconds, decide)
        systems = train_experts(heads, config.routed, training, config.routing) + train_baselines(training)

    # How well each system answers, and which topics the clusters hold
    scores = plan.evaluator(systems)
    tags = tag_topics(encoded, plan.categories, config.tagger, config.vllm)
    return Steps(trunk, partitions, heads, training, systems, scores, tags)
