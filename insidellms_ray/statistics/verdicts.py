"""Verdicts on a family of paired differences, corrected for multiple comparisons."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from insidellms_ray.statistics.paired import PairedDifference

DEFAULT_MARGIN = 0.02

KL_FLOORS = {"float32": 1e-6, "float16": 2e-4, "bfloat16": 5e-3}
"""An upper bound, in nats, on the mean KL that rounding causes in each dtype. See docs/audits.md."""


class Verdict(StrEnum):
    IMPROVED = "improved"
    REGRESSED = "regressed"
    CHANGED = "changed"
    """A significant change in a metric that has no better direction."""
    EQUIVALENT = "equivalent"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Hypothesis:
    """One difference to test. `higher_is_better` is None if neither direction is better."""

    difference: PairedDifference
    higher_is_better: bool | None = True
    test_key: Hashable = None
    """Equal for hypotheses whose per-item changes are proportional, which makes them one test."""


@dataclass(frozen=True)
class Decision:
    """The outcome of testing one hypothesis within its family."""

    verdict: Verdict
    significant: bool
    p_adjusted: float
    margin: float
    min_detectable_change: float | None


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Return Holm's (1979) adjusted p-values, in the order of `p_values`."""
    adjusted, running_max = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        running_max = max(running_max, min(1.0, (len(p_values) - rank) * p_values[index]))
        adjusted[index] = running_max
    return adjusted


def decide_hypotheses(
    hypotheses: Sequence[Hypothesis], level: float = 0.95, margin: float = DEFAULT_MARGIN
) -> list[Decision]:
    """Return a decision for each hypothesis, with a family-wise error rate of at most 1 - `level`.

    The equivalence `margin` is absolute for scores in [0, 1], and relative to the base mean for others.
    """
    alpha = 1 - level
    keys = [index if entry.test_key is None else entry.test_key for index, entry in enumerate(hypotheses)]
    # Tarone (1990): a test with too few changes to reach alpha cannot reject, so it is not in the family.
    family = {
        key: hypothesis.difference.p_value
        for key, hypothesis in zip(keys, hypotheses, strict=True)
        if hypothesis.difference.min_p_value <= alpha
    }
    adjusted = dict(zip(family, adjust_p_values(list(family.values())), strict=True))
    decisions = []
    for key, hypothesis in zip(keys, hypotheses, strict=True):
        difference, higher_is_better = hypothesis.difference, hypothesis.higher_is_better
        p_adjusted = max(adjusted.get(key, 0.0), difference.p_value)
        absolute_margin = margin if difference.bounded else margin * abs(difference.base_mean)
        detectable = difference.compute_min_detectable_change(alpha / (len(family) + (key not in family)))
        verdict, significant = Verdict.INCONCLUSIVE, False
        if (low := difference.ci_low) is not None and (high := difference.ci_high) is not None:
            # The sign-flip test assumes symmetric changes. An interval with the same correction does not.
            correction = p_adjusted / difference.p_value if difference.p_value else len(family)
            significant = p_adjusted <= alpha and difference.excludes_zero(1 - alpha / correction)
            if significant and higher_is_better is None:
                verdict = Verdict.CHANGED
            elif significant:
                verdict = (
                    Verdict.IMPROVED if (difference.delta > 0) == higher_is_better else Verdict.REGRESSED
                )
            elif detectable is not None and -absolute_margin <= low and high <= absolute_margin:
                verdict = Verdict.EQUIVALENT
        decisions.append(Decision(verdict, significant, p_adjusted, absolute_margin, detectable))
    return decisions
