# The real-data study of docs/benchmarks.md. Name the data with --set sources.0.path=FILE.
name: calls
backbone: {model: HuggingFaceTB/SmolLM2-135M-Instruct, max_answer_tokens: 48}
sources:
  - {name: calls, path: calls.jsonl}
representations: [average, attention, funnel, encoder]
layers: [14]
funnel: {recipe: paper, width: 128}
partition: {k: [8]}
experts:
  representations: [funnel]
  baselines: [base, majority]
  regimes: [plugin]
  steps: 30
  learning_rate: 2.0e-3
