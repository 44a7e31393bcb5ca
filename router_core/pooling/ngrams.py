"""A linear model on a question's character n-grams, whose prediction is added to the Funnel's.

Both predict the same targets. The Funnel generalises by meaning, but only in languages that the backbone
knows well. N-grams remember the words of the training rows in any language, and ignore case and punctuation.

The hashes of n-grams this short can be listed, and those of one row chain into its text. So the model keeps
only the n-grams that several units have.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from router_core.data.units import MIN_UNITS

MAX_ROWS = 20_000
_MAX_NGRAMS = 2**17
_RIDGE = 0.3
# Common n-grams would take over the weight of the rare ones that are left out, and a vague text such as
# "And?" would seem to state a topic. So an n-gram's penalty falls with this power of its idf.
_PENALTY_POWER = 2
_SPACE = ord(" ")  # a single character is its own hash
_SURE_LENGTH = 0.8  # of a prediction. That of a follow-up seldom reaches two thirds of it
# Stored weights depend on these three, so changing one needs a new bundle format.
_LONGEST, _END_CHARACTERS, _HASH_BASE = 4, 500, np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Ngrams:
    hashes: np.ndarray  # [n]: the known n-grams, sorted
    idf: np.ndarray  # [n + 1]: the inverse document frequency of each, and then of an unknown one
    weight: np.ndarray  # [n, targets]
    shares: np.ndarray  # [2]: of the Funnel's unit vector, and of this model's prediction

    def __call__(self, vectors: Tensor, texts: Sequence[str]) -> Tensor:
        """Blend the Funnel's vectors [B, width] with the predictions for their texts."""
        pooled, spelled = self._parts(vectors, texts)
        return float(self.shares[0]) * pooled + float(self.shares[1]) * spelled

    def familiarity(self, texts: Sequence[str]) -> list[float]:
        """About 1 or more for a text that states a training topic. A vague one gets a short prediction."""
        return (np.linalg.norm(self.predict(texts), axis=1) / _SURE_LENGTH).tolist()

    @classmethod
    def fit(
        cls,
        texts: Sequence[str],
        units: Sequence[str],
        targets: np.ndarray,
        weights: np.ndarray | None = None,
    ) -> Self:
        """Ridge regression on TF-IDF vectors."""
        from scipy.sparse import csr_matrix  # a vLLM worker, which only predicts, may lack these
        from sklearn.linear_model import Ridge

        hashes, rows = np.unique(np.concatenate([_count(text)[0] for text in texts]), return_counts=True)
        shared = np.flatnonzero(np.isin(hashes, _shared(texts, units)))
        kept = np.sort(shared[np.argsort(-rows[shared], kind="stable")[:_MAX_NGRAMS]])
        idf = 1 + np.log((1 + len(texts)) / (1 + np.append(rows[kept], 0)))
        model = cls(hashes[kept], idf.astype(np.float32), np.empty(0), np.ones(2, np.float32))

        columns, values = zip(*map(model._tf_idf, texts), strict=True)
        starts = np.cumsum([0, *map(len, columns)])
        features = csr_matrix(
            (np.concatenate(values), np.concatenate(columns), starts), (len(texts), len(kept))
        )
        scales = (model.idf[:-1] / model.idf[:-1].mean()) ** (_PENALTY_POWER / 2)
        features.data *= scales[features.indices]
        ridge = Ridge(_RIDGE, fit_intercept=False, solver="sparse_cg", tol=1e-3).fit(
            features, targets, weights
        )
        return replace(
            model, weight=np.ascontiguousarray(np.atleast_2d(ridge.coef_ * scales).T, dtype=np.float16)
        )

    def limited_to(self, texts: Sequence[str], units: Sequence[str]) -> Self:
        """Without the n-grams that too few of these units have."""
        kept = np.isin(self.hashes, _shared(texts, units)) & ~self.rare
        idf = self.idf[np.append(kept, True)]
        return replace(self, hashes=self.hashes[kept], idf=idf, weight=self.weight[kept])

    @property
    def rare(self) -> np.ndarray:
        """Which n-grams too few training rows had, by their `idf`. Only an earlier release kept any."""
        rows = np.exp(self.idf[-1] - self.idf[:-1]).round() - 1
        return np.asarray((rows < MIN_UNITS) & (self.hashes != _SPACE))

    def weighed_on(self, vectors: Tensor, texts: Sequence[str], targets: np.ndarray) -> Self:
        """With shares that are fitted on held-out rows. On training rows, both parts are nearly exact."""
        from scipy.optimize import nnls

        parts = torch.stack(self._parts(vectors, texts), dim=2).flatten(0, 1)
        wanted = _to_width(torch.from_numpy(targets), vectors.shape[1]).flatten()
        pooled, spelled = nnls(parts.numpy(), wanted.numpy())[0]
        # Only the Funnel's vector changes with case and punctuation. Squaring its share leaves a strong
        # Funnel in charge, and keeps a weak one from moving routes.
        kept = pooled * min(pooled, 1)
        shares = [kept, spelled + pooled - kept]
        return replace(self, shares=np.maximum(shares, 1e-3).astype(np.float32))  # so that no vector is zero

    def _parts(self, vectors: Tensor, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        spelled = torch.from_numpy(self.predict(texts)).to(vectors.device)
        return F.normalize(vectors, dim=1), _to_width(spelled, vectors.shape[1])

    def predict(self, texts: Sequence[str]) -> np.ndarray:
        predictions = [
            np.einsum("n,nt->t", values, self.weight[columns].astype(np.float32))
            for columns, values in map(self._tf_idf, texts)
        ]
        return np.stack(predictions)

    def _tf_idf(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The known n-grams' places and values. Unknown ones count in the norm, so they weaken the vote."""
        hashes, counts = _count(text)
        columns = self.hashes.searchsorted(hashes).clip(max=len(self.hashes) - 1)
        known = self.hashes[columns] == hashes
        values = (1 + np.log(counts, dtype=np.float32)) * self.idf[np.where(known, columns, -1)]
        return columns[known], values[known] / np.linalg.norm(values)


def stored_bytes(texts: Sequence[str], units: Sequence[str], dimensions: int) -> int:
    """The size of a model that is fitted on these texts."""
    return min(len(_shared(texts, units)), _MAX_NGRAMS) * (8 + 4 + 2 * dimensions)


def _shared(texts: Sequence[str], units: Sequence[str]) -> np.ndarray:
    """The hashes of the n-grams that `MIN_UNITS` units have. The space always counts, so there is one."""
    by_unit = defaultdict(list)
    for text, unit in zip(texts, units, strict=True):
        by_unit[unit].append(_count(text)[0])
    distinct = [np.unique(np.concatenate(own)) for own in by_unit.values()]
    hashes, counts = np.unique(np.concatenate(distinct), return_counts=True)
    return hashes[(counts >= MIN_UNITS) | (hashes == _SPACE)]


def text_ends(text: str) -> str:
    """The part of a text that the model reads. A long prompt has its question at one end."""
    return text if len(text) <= 2 * _END_CHARACTERS else text[:_END_CHARACTERS] + text[-_END_CHARACTERS:]


def _count(text: str) -> tuple[np.ndarray, np.ndarray]:
    """The hash of each distinct n-gram, and how often it occurs."""
    folded = unicodedata.normalize("NFKC", text_ends(text)).casefold()
    words = "".join(c for c in folded if unicodedata.category(c)[0] != "P").split()
    codes = np.fromiter(map(ord, f" {' '.join(words)} "), np.uint64)
    by_length = [codes]
    for length in range(1, _LONGEST):
        by_length.append(by_length[-1][:-1] * _HASH_BASE + codes[length:])
    return np.unique(np.concatenate(by_length), return_counts=True)


def _to_width(targets: Tensor, width: int) -> Tensor:
    """As in the Funnel's training: padded with zeros, or cut to the leading components."""
    return F.pad(targets, (0, width - targets.shape[1]))
