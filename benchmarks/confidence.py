"""How well `answer_confidence` tells right from wrong, what it hands over, and what it costs.

python -m benchmarks.confidence BUNDLE WORKSPACE [OUT_OF_SCOPE.jsonl]

Every third out-of-scope question is left out, because the fallback's distance and the lowest threshold were
chosen on those. Without that file, nothing is generated or timed.
"""

import json
import sys
from pathlib import Path
from statistics import median

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.timing import timed
from router_core import Router, Sample
from router_core.bundle.confidence import Calibration
from router_core.bundle.folder import Bundle
from router_core.inference.generation import run_in_batches
from router_core.inference.loaded import LoadedBundle
from router_core.inference.request import GenerationRequest, Sampling
from storage.warehouse import query
from storage.workspace import Workspace

_BINS, _ACCURACY, _ROUNDS, _BATCH = 10, 0.95, 16, 32


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    bins = (confidence * _BINS).astype(int).clip(max=_BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(right))


def time_ratios(loaded: LoadedBundle, questions: list[str]) -> list[float]:
    """Of a batch with the tokens' probabilities, to the same batch without them. The order alternates."""
    prompter, tokens = loaded.backbone.prompter, loaded.backbone.config.batch_tokens
    prompts = [prompter.question(Sample(question, "")) for question in questions]

    def seconds(logprobs: int | None) -> float:
        limit, sampling = prompter.max_answer_tokens, Sampling(logprobs=logprobs)
        requests = [GenerationRequest(prompt, limit, None, sampling) for prompt in prompts]
        return timed(lambda: list(run_in_batches(loaded.step, requests, _BATCH, tokens)))[0]

    seconds(0)
    rounds = ({side: seconds(side) for side in ((0, None), (None, 0))[n % 2]} for n in range(_ROUNDS))
    return [own[0] / own[None] for own in rounds]


def main(bundle: str, workspace: str, out_of_scope: str | None = None) -> None:
    space, calibration = Workspace.open(workspace), Calibration.read(opened := Bundle.open(bundle))
    assert calibration
    run = [f"train-{Path(bundle).name}"]
    rows = query(
        space, "FROM confidences JOIN samples USING (run, sample_id) WHERE run = $1 ORDER BY sample_id", run
    )
    right, threshold = np.array(rows["correct"], float), calibration.threshold(_ACCURACY)
    print(f"{len(right)} test rows, of which {right.mean():.3f} are right")
    for name in ("answer_confidence", "probability"):
        own = np.array(rows[name])
        print(f"{name}: AUROC {roc_auc_score(right, own):.3f}, error {calibration_error(own, right):.3f}")
    for row in query(
        space, "FROM coverage WHERE run = $1 AND target_accuracy IN (0.9, 0.95, 0.99)", run
    ).to_pylist():
        print("For {target_accuracy}, it keeps {share:.3f}, with an accuracy of {accuracy}".format(**row))
    if out_of_scope is None:
        return

    loaded = LoadedBundle(opened, None, "auto", "auto", generates=True)
    lines = Path(out_of_scope).read_text(encoding="utf-8").splitlines()
    replies = Router(loaded).generate([json.loads(t)["question"] for n, t in enumerate(lines) if n % 3])
    far = sum(reply.route.fallback for reply in replies)
    unsure = sum(not r.route.fallback and (r.answer_confidence or 0) < threshold for r in replies)
    print(f"Of {len(replies)} out-of-scope questions, {far} are far and {unsure} more are unsure", flush=True)

    ratios = time_ratios(loaded, rows["question"].to_pylist()[:_BATCH])
    middle, low, high = median(ratios), min(ratios), max(ratios)
    print(f"With confidence, it takes {middle:.3f} times as long ({low:.3f} to {high:.3f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
