"""Score malformed replies of two lengths. Ten times the text should take about ten times as long.

python -m benchmarks.long_replies
"""

import timeit
from functools import partial

from router_core import Sample
from router_core.evaluation.scorers import find_scorer
from router_core.evaluation.scoring import score_answer

PIECES = [
    *('{"', '{"a":', '{"a"}', "{}", '\\"', "[f(a=", "[f(", "f(a=1,", "<function=f>", "a", " ", "\n"),
    *("1,", "1", "1 ", "answer is ", "\\boxed{", "\\text{", "#### ", "A. "),
]
_ROWS = {
    "call": Sample("q", '{"name": "timer", "arguments": {}}', "call"),
    "number": Sample("q", "2"),
    "choice": Sample("q", "z", "mcq", choices=["x", "y", "z"]),
}


def scores(piece: str, length: int) -> list[float]:
    """Those of replies that repeat the piece."""
    return [
        score_answer(sample, opening + piece * (length // len(piece)), find_scorer(name))[1]
        for name, sample in _ROWS.items()
        for opening in ("", '{"name": "', "[f(a=")
    ]


if __name__ == "__main__":
    for piece in PIECES:
        short, long = (min(timeit.repeat(partial(scores, piece, n), number=1)) for n in (4_000, 40_000))
        print(f"{piece!r}: {long / short:.1f}x")
