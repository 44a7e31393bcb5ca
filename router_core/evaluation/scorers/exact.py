"""Score a label."""

import unicodedata

from router_core.data.sample import Sample

_AROUND = " \"'`*“”„‘’«»「」『』"
_FINAL_MARKS = ".!?,;:。、।؟"


def exact_match(sample: Sample, answer: str) -> float:
    return float(plain_label(answer) in (plain_label(sample.answer), plain_label(sample.reply)))


def plain_label(text: str) -> str:
    """Without case, surrounding space and quotes, or a final mark. "C++" and "C#" stay different."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return text.lstrip(_AROUND).rstrip(_AROUND + _FINAL_MARKS) or text
