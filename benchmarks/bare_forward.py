"""The least that routing one prompt could cost: load a model with transformers, and run it once.

python -m benchmarks.bare_forward MODEL PROMPT
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

if __name__ == "__main__":
    name, prompt = sys.argv[1:]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        print(model(**AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")).logits.shape)
