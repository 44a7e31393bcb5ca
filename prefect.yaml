# Deployments on the work pool `gpu`; see docs/operations.md. Put your own model and data under `&data`.
name: funnel-router

definitions:
  data: &data
    backbone: {model: &model HuggingFaceTB/SmolLM2-135M-Instruct, max_answer_tokens: 48}
    sources: &sources
      - {path: flows/presets/demo.jsonl}
  study: &study
    <<: *data
    name: nightly
    representations: [funnel]
    partition: {k: [4]}
    experts: {baselines: [base], steps: 20, learning_rate: 2.0e-3}
  pool: &pool
    name: gpu

deployments:
  - name: nightly
    entrypoint: flows.study:study
    description: Cluster the data, train one expert per cluster, and score the experts against baselines.
    work_pool: *pool
    schedules:
      - {cron: "0 2 * * *", timezone: UTC}
    parameters: {config: *study, workspace: workspace}

  - name: new-bundle
    entrypoint: flows.train:train
    description: Train a bundle of experts and compare it with one adapter, as `funnel-router train` does.
    work_pool: *pool
    parameters:
      config: {<<: *data, name: train-bundle}
      out: &bundle workspace/bundle
      workspace: workspace

  - name: weekly-retraining
    entrypoint: flows.train:train
    description: Retrain the experts whose rows have changed. A clearly worse bundle is refused. Run new-bundle first.
    work_pool: *pool
    schedules:
      - {cron: "0 4 * * 1", timezone: UTC}
    parameters:
      config: {name: retrain-bundle, backbone: {model: *model}, sources: *sources}  # the bundle decides the rest
      from_bundle: *bundle
      out: *bundle
      workspace: workspace

  - name: routing-latency
    entrypoint: flows.latency:latency
    description: Time the prefill with and without routing.
    work_pool: *pool
    parameters: {config: *study, workspace: workspace}

  - name: synthetic-data
    entrypoint: flows.synthesize:synthesize
    description: Have a model write function calls, or questions on manuals.
    work_pool: *pool
    parameters:
      config: {kind: calls, endpoint: {launch: true}}
      out: function_calls.jsonl
      workspace: workspace
