# The paper's study in small, on public stand-ins, for two cores; see docs/results.md.
# Copy it beside a folder `sources`. So small a judge and tagger prove the plumbing, and nothing else.
name: seven_sources
backbone: {model: HuggingFaceTB/SmolLM2-135M-Instruct, max_tokens: 192, max_answer_tokens: 24, max_cut_rows: 1}
sources:
  - {reader: click, path: sources/click, limit: 50}
  - {reader: dolly, path: sources/dolly, limit: 50}
  - {reader: medqa, path: sources/medqa, limit: 50}
  - {reader: cnmleqa, path: sources/cnmleqa, limit: 50}
  - {reader: cmmlu, path: sources/cmmlu, limit: 50}
  - {reader: massive, path: sources/massive, limit: 50}
  - {reader: delucionqa, path: sources/delucionqa, limit: 50}
layers: [14, 23]
funnel: {recipe: paper, epochs: 6, batch_size: 32}
partition: {k: [4]}
experts:
  recipe: independent
  representations: [funnel]
  regimes: [plugin, all_layers]
  baselines: [base, multi_task]
  baseline_regimes: [all_layers]
  steps: 4
  batch_size: 4
  learning_rate: 2.0e-3
judge: &small
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  launch: true
  max_tokens: 96
  arguments: [--dtype=float32, --enforce-eager]
tagger: *small
latency: {prompt_tokens: [17, 64, 256], repeats: 3}
