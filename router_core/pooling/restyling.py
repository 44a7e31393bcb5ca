"""Vary the case and punctuation of training questions, so that the router learns to ignore them."""

import random
import unicodedata
from dataclasses import replace

from router_core.data.sample import StudySample

RESTYLED_SHARE = 0.5  # of the training questions, if there is a trunk. The paper restyles none


def restyle(sample: StudySample, share: float) -> StudySample:
    """For this share of the samples, switch the first letter's case, the final mark, or both."""
    draw, text = random.Random(sample.sample_id), sample.question
    if draw.random() >= share or len(text) < 2:
        return sample
    case, mark = draw.choice([(True, False), (False, True), (True, True)])
    if case:
        text = text[0].swapcase() + text[1:]
    if mark:
        marks = "?.!" if unicodedata.east_asian_width(text[-2]) != "W" else "?.!\uff1f\u3002\uff01"
        text = text[:-1] if text[-1] in marks else text + draw.choice(marks)
    return replace(sample, question=text)
