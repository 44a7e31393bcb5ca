# The paper's whole experiment; see docs/studies.md. It needs GPUs, vLLM, and the two files that
# `funnel-router synthesize` writes, in the current folder.
name: paper
backbone:
  model: meta-llama/Llama-3.1-8B-Instruct
  dtype: bfloat16
  span: all
  max_tokens: 1024
  max_answer_tokens: 1024
  max_cut_rows: 1
sources:
  - {reader: benchhub_ko, limit: 10000}
  - {reader: orca_qa, limit: 10000}
  - {reader: medqa, limit: 10000}
  - {reader: cnmleqa, limit: 10000}
  - {reader: cmmlu, limit: 10000}
  - {path: function_calls.jsonl, limit: 10000}
  - {path: manuals.jsonl, limit: 10000}
layers: [2, 7, 11, 15, 23, 27]
funnel: {recipe: paper, width: 4096, epochs: 3, temperature: 0.25, ema: 0.95}
encoder: {model: Qwen/Qwen3-Embedding-8B, dtype: bfloat16, batch_size: 16}
partition: {k: [8], reducer: umap, dimensions: 256}
experts:
  recipe: independent
  regimes: [all_layers, plugin]
  baseline_regimes: [all_layers]
  multi_task_draws: sources
  rank: 16
  dropout: 0.05
  learning_rate: 2.0e-4
  batch_size: 8
  steps: 2000
  engine: vllm
judge: {model: google/gemma-3-27b-it, launch: true, concurrency: 128}
tagger: {model: google/gemma-3-27b-it, launch: true, concurrency: 128}
latency: {engine: vllm}
