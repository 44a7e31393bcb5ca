"""Tiny random models of several families, and small data for them."""

import json
from functools import cache
from pathlib import Path

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from router_core.backbone.config import BackboneConfig
from router_core.backbone.model import shared_backbone
from router_core.backbone.resolve import resolve_model

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUESTS = Path(__file__).with_name("requests.jsonl")  # model-written: 192 requests, each in 5 languages
DEMO_ROWS = [json.loads(line) for line in REQUESTS.read_text(encoding="utf-8").splitlines()]
CAUSAL = ["llama", "qwen2", "qwen3", "gemma2", "gemma3", "gemma3_vision"]
DEPTH = 4

TEMPLATE = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}<|turn|>system\nBe brief.<|end|>\n{% endif %}"
    "{% if tools %}{{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


@cache
def _vocabulary():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=700,
        special_tokens=["<s>", "<pad>", "</s>", "<|turn|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(
        (row[side] for row in DEMO_ROWS for side in ("question", "answer")), trainer
    )
    return tokenizer.to_str()


def save_model(family, folder, template=TEMPLATE, context=512, head_dim=8, width=32):
    """Weights are large enough for attention to be far from uniform, and windows short enough to bite."""
    shape = {
        "vocab_size": 704,
        "hidden_size": width,
        "intermediate_size": 48 if width == 32 else 2 * width,
        "num_hidden_layers": DEPTH,
        "num_attention_heads": 4,
        "max_position_embeddings": context,
        "initializer_range": 0.2,
        "bos_token_id": 0,
        "pad_token_id": 1,
        "eos_token_id": 2,
    }
    grouped = shape | {"num_key_value_heads": 2, "head_dim": head_dim}
    windowed = grouped | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2}
    gemma = windowed | {"query_pre_attn_scalar": 4}
    eyes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": DEPTH, "num_attention_heads": 2}
    mixture = {"num_local_experts": 4, "num_experts_per_tok": 2}
    qwen_mixture = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    hybrid = grouped | {
        "layer_types": ["linear_attention", "full_attention"] * 2,
        **{f"linear_{side}_head_dim": 8 for side in ("key", "value")},
        **{f"linear_num_{side}_heads": 2 for side in ("key", "value")},
    }
    per_layer = windowed | {
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 704,
        "hidden_size_per_layer_input": 4,
    }
    config = {
        "llama": lambda: tf.LlamaConfig(**grouped | {"head_dim": 32}),  # the smallest that vLLM runs
        "qwen2": lambda: tf.Qwen2Config(**windowed, use_sliding_window=True),
        "mistral": lambda: tf.MistralConfig(**grouped, sliding_window=None),
        # vLLM's Qwen2 refuses a window in only some blocks, and ignores `head_dim`.
        "qwen2_full": lambda: tf.Qwen2Config(**grouped | {"hidden_size": 4 * head_dim}),
        "qwen3": lambda: tf.Qwen3Config(**grouped),
        "gemma2": lambda: tf.Gemma2Config(**gemma, attn_logit_softcapping=2.0, final_logit_softcapping=3.0),
        "gemma3": lambda: tf.Gemma3TextConfig(**gemma),
        "gemma3_vision": lambda: tf.Gemma3Config(
            text_config=gemma,
            vision_config=eyes | {"image_size": 8, "patch_size": 4},
            mm_tokens_per_image=4,
            image_token_index=703,
        ),
        "phi3": lambda: tf.Phi3Config(**grouped),
        "phi3_long": lambda: tf.Phi3Config(
            **grouped,
            original_max_position_embeddings=32,
            rope_parameters={"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4},
        ),
        "rwkv": lambda: tf.RwkvConfig(
            vocab_size=704, hidden_size=32, num_hidden_layers=DEPTH, context_length=context
        ),
        "phi": lambda: tf.PhiConfig(**shape),
        "mixtral": lambda: tf.MixtralConfig(**grouped, **mixture),
        "qwen2_moe": lambda: tf.Qwen2MoeConfig(**grouped, **qwen_mixture, shared_expert_intermediate_size=16),
        "qwen3_moe": lambda: tf.Qwen3MoeConfig(**grouped, **qwen_mixture),
        "gpt_oss": lambda: tf.GptOssConfig(**windowed, **mixture),
        "qwen3_5": lambda: tf.Qwen3_5TextConfig(**hybrid),
        "qwen3_5_vision": lambda: tf.Qwen3_5Config(
            text_config=hybrid,
            vision_config={
                "depth": 1,
                "hidden_size": 8,
                "intermediate_size": 8,
                "num_heads": 2,
                "out_hidden_size": 32,
            },
        ),
        "qwen3_next": lambda: tf.Qwen3NextConfig(
            **hybrid, **qwen_mixture, shared_expert_intermediate_size=16
        ),
        "gemma4": lambda: tf.Gemma4TextConfig(**per_layer, global_head_dim=2 * head_dim),
        "gemma3n": lambda: tf.Gemma3nTextConfig(
            **per_layer, laurel_rank=4, activation_sparsity_pattern=[0.0] * DEPTH
        ),
        "llama4": lambda: tf.Llama4TextConfig(
            **grouped, **mixture, intermediate_size_mlp=48, attention_chunk_size=8
        ),
        "mistral3": lambda: tf.Mistral3Config(
            text_config=grouped | {"model_type": "mistral", "sliding_window": None},
            vision_config=eyes | {"model_type": "pixtral", "head_dim": 4},
            image_token_index=703,
        ),
        "mamba": lambda: tf.MambaConfig(
            vocab_size=704, hidden_size=32, num_hidden_layers=DEPTH, state_size=4
        ),
        "xlm_roberta": lambda: tf.XLMRobertaConfig(**shape),
        "t5": lambda: tf.T5Config(vocab_size=704, d_model=32, d_ff=32, num_layers=DEPTH),
        "gpt2": lambda: tf.GPT2Config(**shape),
        "lfm2": lambda: tf.Lfm2Config(**grouped, layer_types=["conv", "full_attention"] * 2),
    }[family]()
    torch.manual_seed(0)
    encoder = family in ("xlm_roberta", "t5")
    _loader(config, not encoder).from_config(config).save_pretrained(folder)
    tf.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_vocabulary()),
        bos_token="<s>",
        eos_token="</s>",
        **({"cls_token": "<s>", "sep_token": "</s>", "pad_token": "<pad>"} if encoder else {}),
        chat_template=None if encoder else template,
    ).save_pretrained(folder)
    return str(folder)


def _loader(config, causal):
    if hasattr(config, "vision_config"):
        return tf.AutoModelForImageTextToText
    return tf.AutoModelForCausalLM if causal else tf.AutoModel


def backbone_of(model, **settings):
    settings = {"device": "cpu", "dtype": "float32", **settings}
    return shared_backbone(resolve_model(BackboneConfig(model=model, **settings)))


def reference_model(model, causal=True):
    """Plain transformers with eager attention: none of the product's code."""
    loader = _loader(tf.AutoConfig.from_pretrained(model), causal)
    return loader.from_pretrained(model, attn_implementation="eager", dtype=torch.float32).eval()


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path
