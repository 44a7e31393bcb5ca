# The study of docs/benchmarks.md on exam questions, for --until partition.
name: exams
seeds: [0, 1, 2]
backbone: {model: FacebookAI/xlm-roberta-base}
sources:
  - {name: exams, path: exams.jsonl}
representations: [funnel, encoder]
layers: [7]
partition: {k: [5]}
