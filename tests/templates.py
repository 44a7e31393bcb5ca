"""Small chat templates, each with the habits of one model family."""

from tiny import save_model
from transformers import AutoTokenizer

from router_core.backbone.architecture import read_architecture
from router_core.backbone.config import BackboneConfig
from router_core.backbone.prompts import Prompter

_CHATML = """
{%- if tools %}<|turn|>system
{{ messages[0].content ~ '\\n' if messages[0].role == 'system' }}Tools:
{%- for tool in tools %}{{ '\\n' ~ tool | tojson }}{% endfor %}<|end|>{{ '\\n' }}{% endif %}
{%- for m in messages[1 if tools and messages[0].role == 'system' else 0:] %}
{%- if m.role == 'assistant' %}{{ '<|turn|>assistant\\n' }}OPENTHOUGHT{{ m.content }}
{%- for call in m.tool_calls or [] %}{{ '<tool_call>\\n' ~ call.function | tojson ~ '\\n</tool_call>' }}
{%- endfor %}{{ '<|end|>\\n' }}CLOSE
{%- elif m.role == 'tool' %}{{ '<|turn|>user\\n<tool_response>' ~ m.content ~ '</tool_response><|end|>\\n' }}
{%- else %}{{ '<|turn|>' ~ m.role ~ '\\n' ~ m.content ~ '<|end|>\\n' }}{% endif %}{% endfor %}
{%- if add_generation_prompt %}{{ '<|turn|>assistant\\n' }}SWITCH{% endif %}
""".strip()


def _chatml(**parts):
    template = _CHATML
    for name in ("OPEN", "CLOSE", "THOUGHT", "SWITCH"):
        template = template.replace(name, parts.get(name.lower(), ""))
    return template


TEMPLATES = {
    "qwen2.5": _chatml(),
    "marked": _chatml(open="{% generation %}", close="{% endgeneration %}"),
    # Only the last turn has a think block. With thinking off, the prompt holds an empty one.
    "qwen3": _chatml(
        thought="{{ '<think>\\n' ~ (m.reasoning_content or '') ~ '\\n</think>\\n\\n' if loop.last }}",
        switch="{{ '<think>\\n\\n</think>\\n\\n' if not enable_thinking }}",
    ),
    # The prompt opens the think block, and no finished turn has one. Tools and calls are ignored.
    "r1": """
{{- bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}
{{- '<|turn|>A:' ~ m.content.split('</think>')[-1] ~ '<|end|>' }}
{%- elif m.role != 'tool' %}{{ '<|turn|>U:' ~ m.content }}{% endif %}{% endfor %}
{{- '<|turn|>A:<think>\\n' if add_generation_prompt }}""",
    # One call per turn, with `parameters`. The tools are in the first user turn.
    "llama": """
{{- bos_token }}{% for m in messages %}
{{- '<|turn|>' ~ ('ipython' if m.role == 'tool' else m.role) ~ '\\n\\n' }}
{%- if tools and m is sameas (messages | selectattr('role', 'eq', 'user') | first) %}
{%- for tool in tools %}{{ tool | tojson(indent=4) ~ '\\n\\n' }}{% endfor %}{% endif %}
{%- if 'tool_calls' in m %}{{ raise_exception('One call at a time') if m.tool_calls | length > 1 }}
{%- set call = m.tool_calls[0].function %}
{{- '{"name": "' ~ call.name ~ '", "parameters": ' ~ call.arguments | tojson ~ '}' }}
{%- else %}{{ m.content | trim }}{% endif %}<|end|>{% endfor %}
{{- '<|turn|>assistant\\n\\n' if add_generation_prompt }}""",
    # Roles must alternate, ids have 9 characters, and the tools and system text follow the last user turn.
    "mistral": """
{%- set chat = messages | rejectattr('role', 'eq', 'system') | list %}
{%- for m in chat if m.role != 'tool' and m.tool_calls is undefined %}
{{- raise_exception('Roles must alternate') if (m.role == 'user') != (loop.index is odd) }}{% endfor %}
{{- bos_token }}{% for m in chat %}{% if m.role == 'user' %}
{%- if tools and m == chat | selectattr('role', 'eq', 'user') | list | last %}
{{- '[TOOLS]' ~ tools | map(attribute='function') | list | tojson }}{% endif %}
{{- '[INST] ' ~ (messages[0].content ~ '\\n\\n' if loop.last and messages[0].role == 'system' else '') }}
{{- m.content ~ '[/INST]' }}
{%- elif m.role == 'tool' %}{{ raise_exception('Bad id') if m.tool_call_id | length != 9 }}
{{- '[RESULT]' ~ m.tool_call_id ~ m.content }}
{%- elif m.tool_calls is defined %}[CALLS]{% for call in m.tool_calls %}
{{- raise_exception('Bad id') if call.id | length != 9 }}
{{- call.function | tojson ~ call.id }}{% endfor %}</s>
{%- else %}{{ ' ' ~ m.content }}</s>{% endif %}{% endfor %}""",
}


def prompter_with(template, folder, context=8192, **settings):
    model = save_model("llama", folder, TEMPLATES.get(template, template), context)
    config = BackboneConfig(model=model, **{"max_tokens": context, "max_answer_tokens": 512, **settings})
    return Prompter(config, read_architecture(config))


def reference_tokenizer(prompter):
    """None of the product's code."""
    return AutoTokenizer.from_pretrained(prompter.config.model)
