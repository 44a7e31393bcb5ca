# The router of `train` on conversations, after a short trunk. See docs/results.md.
name: dialogues
backbone: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
sources:
  - {name: dialogues, path: dialogues.jsonl}
representations: [funnel]
partition: {k: [16], reducer: none}
experts: {total_steps: 18}
