# The paper's study on function calls; see docs/results.md. Name the data with --set sources.0.path=FILE.
name: calls
seeds: [0, 1, 2]
# An answer opens with its endpoint, which is all that is scored.
backbone: {model: HuggingFaceTB/SmolLM2-135M-Instruct, max_answer_tokens: 16, max_cut_rows: 1}
scorer: endpoint
sources:
  - {name: calls, path: calls.jsonl}
representations: [average, funnel, encoder]
layers: [14]
funnel: {remove_language: true}
encoder: {distilled: false}
partition: {k: [8]}
experts:
  recipe: independent
  representations: [funnel, average]
  baselines: [multi_task_equal_compute, majority]
  steps: 20
