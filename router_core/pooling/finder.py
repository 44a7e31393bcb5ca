"""Find the question in a user's turn, among greetings, passages, quoted mail and a client's notes.

A turn is cut into pieces at punctuation, line ends and capitalised words. Each piece gets the log-odds of
being part of a question, from its hidden states and its spelling. The best run of pieces is the question.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import numpy as np
import regex
import torch
from safetensors.numpy import load, save
from torch.nn import functional as F

from router_core.backbone.prompts import UserTurn
from router_core.backbone.tokens import TokenStates
from router_core.data.follow_ups import turn_shares
from router_core.pooling.ngrams import Ngrams

# Stored weights depend on what a piece is, so changing that needs a new bundle format.
_WORD = r"[^\p{P}\p{S}\s]+"
_SPACE = r"[^\S\n]+(?!\p{Lu}\p{Ll})"  # after a question without a final mark, a capital starts the sign-off
_PIECE = regex.compile(rf"{_WORD}(?:(?:{_SPACE}|[-'\u2019./:@_]){_WORD})*")
VIEWS = 4  # of a piece's states: their mean, the last one, the next one, and the mean of its line
# Tuned on validation rows and wrappers.
_REGULARISATION = 1 / 6  # per feature
_SPELLING_WEIGHT = 2.5
_CAUTION = 0.75  # off the log-odds, because new wrappers look more like questions than the known ones do
_SURE = 5.0  # log-odds beyond which the spelling cannot change much, and is not worth its time
# A scrap such as a name or "Tuesday" could outscore the question, or get a foreign prompt past the fallback.
_FEW_TOKENS, _SCRAP_PENALTY = 7, 2.0
_MOST_QUESTION_PIECES = 8  # that one example teaches, so that long questions do not fill the memory


class Question(NamedTuple):
    """What the router reads of one turn."""

    states: TokenStates
    text: str
    after_text: bool = False
    """Whether other text of the turn comes before it, which shifts its states."""
    score: float = math.inf
    """Above 0 if the turn probably asks something."""


class Pieces:
    def __init__(self, spelling: Sequence[str]) -> None:
        self.text = "".join(spelling)
        self.characters = np.array([match.span() for match in _PIECE.finditer(self.text)], int).reshape(-1, 2)
        (starts, stops), ends = self.characters.T, np.fromiter(accumulate(map(len, spelling)), int)
        # A token may hold only some bytes of a character, or reach past the end of a piece.
        last = np.maximum(ends.searchsorted(stops, "right"), ends.searchsorted(stops) + 1)
        self.tokens = np.stack([ends.searchsorted(starts, "right"), last], axis=1)
        self.lines = np.cumsum(
            [self.text.count("\n", *pair) > 0 for pair in pairwise([0, *starts])], dtype=int
        )

    def __len__(self) -> int:
        return len(self.characters)

    def texts(self, chosen: Iterable[int]) -> list[str]:
        return [self.text[slice(*self.characters[piece])] for piece in chosen]

    def views(self, values: np.ndarray) -> np.ndarray:
        """From a vector per token, [T, d], to [pieces, `VIEWS`, d].

        The next token is mostly a mark or a line end, whose state sums up the clause.
        """
        (starts, stops), running = self.tokens.T, np.pad(values.cumsum(axis=0, dtype=float), ((1, 0), (0, 0)))
        sums, counts = running[stops] - running[starts], (stops - starts)[:, None]
        _, firsts, line = np.unique(self.lines, return_index=True, return_inverse=True)
        by_line = np.add.reduceat(sums, firsts) / np.add.reduceat(counts, firsts)
        last, after = values[stops - 1], values.take(stops, axis=0, mode="clip")
        return np.stack([sums / counts, last, after, by_line[line]], axis=1, dtype=np.float32)


def labelled_views(states: TokenStates, turn: UserTurn, question: slice) -> tuple[np.ndarray, np.ndarray]:
    """The views of a turn's pieces, and whether each lies mostly in the `question`'s characters."""
    if not (pieces := Pieces(turn.spelling)):
        return np.empty((0, VIEWS, states.states.shape[1]), np.float32), np.empty(0, bool)
    (starts, stops), (start, stop, _) = pieces.characters.T, question.indices(len(pieces.text))
    asks = np.minimum(stops, stop) - np.maximum(starts, start) > 0.4 * (stops - starts)
    own = np.flatnonzero(asks)
    kept = np.union1d(np.flatnonzero(~asks), own[:: math.ceil(len(own) / _MOST_QUESTION_PIECES) or 1])
    return pieces.views(F.normalize(states.states.float()).numpy())[kept], asks[kept]


@dataclass(frozen=True)
class Finder:
    weight: np.ndarray  # [d, views]
    bias: np.ndarray  # [1]
    spelling: Ngrams
    """It predicts 1 for a piece of a question, and -1 for any other."""

    def __call__(self, states: TokenStates, turn: UserTurn) -> Question:
        if not (pieces := Pieces(turn.spelling)):
            return Question(states, turn.text, score=-math.inf)
        by_token = F.normalize(states.states.float()) @ torch.from_numpy(self.weight).to(states.states.device)
        scores = np.einsum("pvv->p", pieces.views(by_token.numpy(force=True))) + self.bias
        if len(unsure := np.flatnonzero(abs(scores) < _SURE)):
            scores[unsure] += _SPELLING_WEIGHT * self.spelling.predict(pieces.texts(unsure))[:, 0]
        score, first, last = _best_run(scores, pieces.tokens)
        tokens = slice(pieces.tokens[first, 0], pieces.tokens[last, 1])
        text = pieces.text[pieces.characters[first, 0] : pieces.characters[last, 1]]
        return Question(TokenStates(states.states[tokens], states.received[tokens]), text, first > 0, score)

    @classmethod
    def fit(cls, views: np.ndarray, asks: np.ndarray, spelling: Ngrams) -> Self:
        """Logistic regression, on what `labelled_views` gives."""
        from sklearn.linear_model import LogisticRegression  # a vLLM worker, which only predicts, may lack it
        from sklearn.preprocessing import StandardScaler

        if asks.all() or not asks.any():  # no wrapper fits into the context, or no question has a word
            return cls(np.zeros(views.shape[:0:-1], np.float32), np.full(1, _SURE, np.float32), spelling)
        features = (scale := StandardScaler()).fit_transform(views.reshape(len(views), -1))
        model = LogisticRegression(
            C=1 / (_REGULARISATION * features.shape[1]), class_weight="balanced", max_iter=1000
        ).fit(features, asks)
        weight = model.coef_[0] / scale.scale_
        bias = model.intercept_ - weight @ scale.mean_ - _CAUTION
        return cls(
            weight.reshape(VIEWS, -1).T.astype(np.float32, order="C"), bias.astype(np.float32), spelling
        )

    def limited_to(self, questions: Sequence[str], units: Sequence[str], wrappers: Sequence[str]) -> Self:
        """Without the n-grams that only rows which have left the data had."""
        texts, own, _ = _spelled_pieces(questions, units, wrappers)
        return replace(self, spelling=self.spelling.limited_to(texts, own))

    def to_bytes(self) -> bytes:
        spelling = {f"spelling.{name}": value for name, value in vars(self.spelling).items()}
        return save({"weight": self.weight, "bias": self.bias, **spelling})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        arrays = load(content)
        weight, bias = arrays.pop("weight"), arrays.pop("bias")
        return cls(weight, bias, Ngrams(**{name.partition(".")[2]: own for name, own in arrays.items()}))


def fit_spelling(questions: Sequence[str], units: Sequence[str], wrappers: Sequence[str]) -> Ngrams:
    texts, own, asks = _spelled_pieces(questions, units, wrappers)
    # Both classes weigh the same in all, so that a piece of unknown words gets about 0.
    weights = len(asks) / (2 * np.bincount(asks, minlength=2).clip(min=1))[asks.astype(int)]
    return Ngrams.fit(texts, own, np.where(asks, 1.0, -1.0)[:, None], weights)


def _spelled_pieces(
    questions: Sequence[str], units: Sequence[str], wrappers: Sequence[str]
) -> tuple[list[str], list[str], np.ndarray]:
    """Each piece's text, its unit, and whether it is from a question. A wrapper is a unit of its own."""
    asked = [
        (piece, unit)
        for text, unit in zip(questions, units, strict=True)
        for own in [_PIECE.findall(text)]
        for piece in own[:: math.ceil(len(own) / _MOST_QUESTION_PIECES) or 1]
    ]
    others = [(piece, text) for text in wrappers for piece in _PIECE.findall(text)]
    texts, own = zip(*asked, *others, strict=True)
    return [*texts], [*own], np.arange(len(texts)) < len(asked)


def _best_run(scores: np.ndarray, tokens: np.ndarray) -> tuple[float, int, int]:
    """The largest sum of neighbouring scores, and its first and last place. Very short runs count less."""
    running = np.concatenate([[0], scores.cumsum()])
    lowest = np.minimum.accumulate(running[:-1])
    # For each last piece, the best first one and their sum.
    firsts, sums = (-lowest).searchsorted(-lowest), running[1:] - lowest
    shortness = np.log(_FEW_TOKENS / (tokens[:, 1] - tokens[firsts, 0])).clip(min=0)
    last = int((sums - _SCRAP_PENALTY * shortness).argmax())
    return float(sums[last]), int(firsts[last]), last


def find_questions(
    finder: Finder | None, states: Sequence[TokenStates], turns: Sequence[UserTurn]
) -> list[Question]:
    """Without a finder, each turn is a question as it stands."""
    pairs = zip(states, turns, strict=True)
    return [finder(own, turn) if finder else Question(own, turn.text) for own, turn in pairs]


def question_shares(questions: Sequence[Question], trained_on_chats: bool) -> dict[int, float]:
    """As `turn_shares`, among the turns that ask something, or else for the turn that comes closest.

    To a finder that saw only single questions, a follow-up asks nothing. So the last question decides alone.
    """
    asking = [place for place, question in enumerate(questions) if question.score > 0]
    asking = asking or [max(range(len(questions)), key=lambda place: (questions[place].score, place))]
    shares = turn_shares([questions[place].text for place in asking]) if trained_on_chats else {-1: 1.0}
    return {asking[place]: share for place, share in shares.items()}
