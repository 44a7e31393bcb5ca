"""Score free text by its character n-gram overlap with the gold answer."""

from sacrebleu.metrics import CHRF

from router_core.data.sample import Sample

_CHRF = CHRF()


def chrf(sample: Sample, answer: str) -> float:
    return _CHRF.sentence_score(answer, [sample.answer]).score / 100
