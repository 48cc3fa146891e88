"""avg@n, pass@k and maj@k of one question's n sampled responses."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from statistics import fmean


def pass_at(k: int, correct: Sequence[bool]) -> float:
    """The chance that k of the responses, drawn without replacement, hold a right one."""
    return 1 - math.comb(len(correct) - sum(correct), k) / math.comb(len(correct), k)


def majority_at(k: int, correct: Sequence[bool], votes: Sequence[Hashable | None]) -> float:
    """How often the commonest answer is right, over disjoint sets of k responses. None is no answer."""
    starts = range(0, len(correct) - k + 1, k)
    return fmean(_majority(correct[start : start + k], votes[start : start + k]) for start in starts)


def _majority(correct: Sequence[bool], votes: Sequence[Hashable | None]) -> float:
    """A tie counts as the mean over the tied answers, which is what breaking it at random would give."""
    counts = Counter(vote for vote in votes if vote is not None)
    most = max(counts.values(), default=None)
    return fmean([right for right, vote in zip(correct, votes, strict=True) if counts.get(vote, 0) == most] or [0])


def sampled_accuracy(correct: Sequence[bool], votes: Sequence[Hashable | None], ks: Sequence[int]) -> dict[str, float]:
    passes = {f"pass@{k}": pass_at(k, correct) for k in ks}
    return {f"avg@{len(correct)}": fmean(correct)} | passes | {f"maj@{k}": majority_at(k, correct, votes) for k in ks}
