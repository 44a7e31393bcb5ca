"""The pipeline, from samples to scores. `train`, `study`, `plan` and the others all start from here."""

from flows.planning.plan import Plan
from flows.planning.steps import Steps
from tasks.stages.evaluation.answers import generate_answers
from tasks.stages.evaluation.scores import score_answers
from tasks.stages.evaluation.tags import tag_topics
from tasks.stages.experts.systems import LoraTraining, train_baselines, train_experts
from tasks.stages.partition.choices import Decide, choose_k, choose_layer
from tasks.stages.partition.clusters import cluster, reduce_dimensions
from tasks.stages.partition.head import fit_heads
from tasks.stages.pooling.encoder import EncodedVectors
from tasks.stages.pooling.states import hidden_states
from tasks.stages.pooling.targets import training_targets
from tasks.stages.pooling.training import train_poolers
from tasks.stages.pooling.vectors import pool_states


def pipeline(plan: Plan, decide: Decide) -> Steps:
    """Describe the work as steps. Nothing is computed here, except by `decide` for a setting that is `auto`.

    `flows.runtime.building` builds the steps, and `flows.export` then makes a bundle from them.
    """
    config, samples, layers, ks = plan.config, plan.samples, plan.layers, plan.ks

    # One vector per question
    states = hidden_states(samples, config.backbone, layers)
    encoded = EncodedVectors(samples, config.encoder)
    targets = training_targets(states, encoded, config.funnel)
    trained = train_poolers(states, targets, plan.poolers, config.funnel, plan.seeds)
    vectors = pool_states(states, trained, encoded, config.representations, plan.seeds)
    if config.layers == "auto":
        layers = choose_layer(vectors, targets, decide)

    # Clusters, and the head that routes a new prompt to one of them
    reduced = reduce_dimensions(vectors, layers, config.partition)
    if config.partition.k == "auto":
        ks = choose_k(reduced, config.routed, ks, config.partition, decide)
    partitions = cluster(reduced, ks, config.partition)
    heads = fit_heads(partitions, config.routing)

    # One LoRA per cluster, and the baselines to compare with
    training = LoraTraining(
        samples, config.backbone, config.experts, layers, ks, plan.train_rows, config.seed
    )
    systems = train_experts(heads, config.routed, training, config.routing) + train_baselines(training)
    if plan.until == "partition":
        systems = []

    # How well each system answers, and which topics the clusters hold
    answers = generate_answers(systems, config.backbone, config.experts, config.vllm)
    scores = score_answers(answers, plan.scorer, plan.judge, config.vllm, config.seed)
    tags = tag_topics(encoded, plan.categories, config.tagger, config.vllm)
    return Steps(partitions, heads, training, systems, scores, tags)
