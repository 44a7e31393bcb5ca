"""Refuse to ship an expert whose replies do not end."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from math import sqrt
from statistics import fmean

from router_core.backbone.architecture import read_architecture
from router_core.backbone.config import BackboneConfig
from router_core.backbone.prompts import Prompter
from router_core.backbone.replies import reply_tokens
from router_core.data.sample import StudySample
from router_core.errors import InputError
from router_core.evaluation.profiles import ScoredAnswers

# Greedy decoding makes any small model repeat itself now and then. So the replies that run on must exceed
# half by this many standard errors: 8 of 8, 11 of 12, or 64 of 100.
_SURE = 2.7
_NEAR_LIMIT = 0.9  # a reply is stored as text, which may give a few tokens less than were generated


def check_replies_end(
    backbone: BackboneConfig, rows: Sequence[StudySample], answers: ScoredAnswers, experts: Collection[str]
) -> None:
    """Raises `InputError` if most test replies of one of `experts` run on to the token limit."""
    if backbone.max_cut_rows == 1:
        return
    prompter = Prompter(backbone, read_architecture(backbone))
    limit, runs_on = prompter.max_answer_tokens, defaultdict(list)
    for row in rows:
        if (reply := answers.get(row.sample_id)) and reply["expert"] in experts:
            is_long = len(prompter.encode_text(reply["answer"])) >= _NEAR_LIMIT * limit
            # If the right answer just fits, a reply of that length may well have ended.
            if not (is_long and _NEAR_LIMIT * limit <= len(reply_tokens(prompter, row)) <= limit):
                runs_on[reply["expert"]].append(is_long)
    for expert, own in sorted(runs_on.items()):
        if fmean(own) > 0.5 + _SURE * 0.5 / sqrt(len(own)):
            raise InputError(
                f"No bundle is written, because the replies of the expert {expert} do not end: {sum(own)} of "
                f"its {len(own)} test replies run on to the limit of {limit} tokens. Train it for more "
                "steps, or raise backbone.max_answer_tokens if its answers are that long. If cut replies "
                "are enough for you, run with --set backbone.max_cut_rows=1."
            )
