# The study of docs/results.md on exam questions, for --until partition.
name: exams
seeds: [0, 1, 2]
backbone: {model: FacebookAI/xlm-roberta-base}
sources:
  - {name: exams, path: exams.jsonl}
representations: [funnel, encoder]
layers: [7]
funnel: {remove_language: true}
encoder: {distilled: false}
partition: {k: [5]}
experts: {recipe: independent}
