# A small study that fits two cores. demo.jsonl is model-written: 192 requests, each in 5 languages.
name: demo
backbone: {model: HuggingFaceTB/SmolLM2-135M-Instruct, max_answer_tokens: 48}
sources:
  - {name: demo, path: demo.jsonl}
representations: [average, funnel]
layers: [14]
partition: {k: [8]}
routing: {method: head}
experts:
  representations: [funnel]
  baselines: [base]
  steps: 10
  dropout: 0  # training ends before a row repeats, and drawing the masks takes a fifth of a step on a CPU
