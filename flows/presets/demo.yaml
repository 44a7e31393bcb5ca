# A small run that fits two cores. demo.jsonl is model-written: 240 requests, each in 5 languages.
name: demo
backbone: {model: HuggingFaceTB/SmolLM2-135M-Instruct, max_answer_tokens: 32}
sources:
  - {name: demo, path: demo.jsonl}
representations: [average, funnel]
layers: [14]
funnel: {epochs: 10}
partition: {k: [4]}
routing: {method: head}
experts:
  representations: [funnel]
  baselines: [base]
  steps: 30
  learning_rate: 1.5e-3
  dropout: 0  # few rows repeat, and drawing the masks takes a fifth of a step on a CPU
