# The paper's grid and hyperparameters. It needs GPUs, vLLM, and `sources` of your own:
#   funnel-router study paper --set 'sources=[{path: data.jsonl, limit: 10000}]'
name: paper
backbone: {model: meta-llama/Llama-3.1-8B-Instruct, span: all}
layers: [2, 7, 11, 15, 23, 27]
funnel: {recipe: paper, width: 4096}
encoder: {model: Qwen/Qwen3-Embedding-8B}
partition: {k: [8]}
experts: {regimes: [all_layers, plugin], steps: 2000, engine: vllm}
latency: {engine: vllm}
