# Deployments on the work pool `gpu`; see docs/operations.md. Put your own config under `&config`.
name: funnel-router

definitions:
  config: &config
    name: nightly
    backbone: {model: HuggingFaceTB/SmolLM2-135M-Instruct, max_answer_tokens: 48}
    sources:
      - {path: flows/presets/demo.jsonl}
    representations: [funnel]
    partition: {k: [4]}
    experts: {baselines: [base], steps: 20, learning_rate: 2.0e-3}
  pool: &pool
    name: gpu

deployments:
  - name: nightly
    entrypoint: flows.study:study
    description: Cluster the data, train an expert a cluster, and score the experts against baselines.
    work_pool: *pool
    schedules:
      - {cron: "0 2 * * *", timezone: UTC}
    parameters: {config: *config, workspace: workspace}

  - name: on-demand
    entrypoint: flows.train:train
    description: A study with one cell, and its bundle.
    work_pool: *pool
    parameters: {config: *config, out: workspace/bundle, workspace: workspace}

  - name: on-demand
    entrypoint: flows.latency:latency
    description: Time the prefill with and without routing.
    work_pool: *pool
    parameters: {config: *config, workspace: workspace}

  - name: on-demand
    entrypoint: flows.synthesize:synthesize
    description: Have a model write function calls, or questions on manuals.
    work_pool: *pool
    parameters:
      config: {kind: calls, endpoint: {launch: true}}
      out: function_calls.jsonl
      workspace: workspace
