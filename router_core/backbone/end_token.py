"""Notice a model that never learned the token that ends a reply in its chat template."""

import logging
from typing import Any

import torch

from router_core.backbone.prompts import Prompter

logger = logging.getLogger(__name__)

_SAME = 0.1  # the distance between two rows, as a share of a typical row's length
_ROWS = 2**13


@torch.no_grad()
def warn_of_unlearned_end(model: Any, prompter: Prompter) -> None:
    """Tokens that training never saw all end up with the same output row.

    LoRA does not change those rows, so no adapter can make the model prefer one of them to the others.
    """
    rows, end = model.get_output_embeddings().weight, prompter.end_of_turn
    parts = rows.split(_ROWS)
    distances = torch.cat([(part.float() - rows[end].float()).norm(dim=1) for part in parts])
    distances[[token for token in prompter.stops if token < len(rows)]] = torch.inf
    length = torch.cat([part.float().norm(dim=1) for part in parts]).median()
    if twins := int((distances <= _SAME * length).sum()):
        logger.warning(
            "%s seems never to have learned %s, which ends a reply in its chat template: it cannot tell it "
            "from %d other tokens. Replies may then never stop. Use the model's instruction-tuned version.",
            prompter.config.model,
            prompter.tokenizer.convert_ids_to_tokens(end),
            twins,
        )
