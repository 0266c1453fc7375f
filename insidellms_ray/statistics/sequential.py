"""Anytime-valid inference on the total of a finite population that is sampled without replacement.

The method is that of Waudby-Smith and Ramdas (2020, 2023): bet against a hypothesised total, and reject it once
the capital reaches 1 / alpha. By Ville's inequality, the probability that a true hypothesis is ever rejected is
at most alpha, however often the test is repeated as the sample grows.
"""

from dataclasses import dataclass, replace

import numpy as np

from insidellms_ray.statistics.intervals import FloatArray, Interval

_MAX_STAKE = 0.9
"""The largest fraction of the capital that one observation can lose."""
_CAPITAL_SHARES = {1.0: 0.08, 0.45: 0.17, 0.2: 0.45, 0.09: 0.2, 0.035: 0.06, 0.01: 0.04}
"""The initial capital of each bet, by its size relative to the largest. The best size is about the distance of
the mean from the hypothesis over the variance: 0.2 for two points of accuracy if 10% of the items flip."""
_MAX_LOG_CAPITAL = 100
_BISECTION_STEPS = 24


@dataclass(frozen=True)
class SequentialSample:
    """The first `values` of a random permutation of `population_size` numbers that lie within `bounds`."""

    values: FloatArray
    population_size: int
    bounds: Interval

    def is_total_above(self, threshold: float, alpha: float) -> bool:
        """Return whether the hypothesis that the population's total is at most `threshold` is rejected."""
        values, lower_bound = self.values - self.bounds[0], self.bounds[0]
        null_total = threshold - lower_bound * self.population_size
        if values.sum() > null_total:
            return True
        remaining_counts = self.population_size - np.arange(len(values))
        # The largest mean that the remaining values can have under the hypothesis.
        null_means = np.maximum((null_total - np.cumsum(values) + values) / remaining_counts, 1e-12)
        # The capital is divided between bets of several sizes. Each grows as the population is exhausted, as
        # does the gap between the true and the hypothesised mean of the remaining values.
        largest_bet = 2 * _MAX_STAKE / (self.bounds[1] - lower_bound)
        bets = largest_bet * self.population_size / remaining_counts
        capital = np.zeros(len(values))
        for size, share in _CAPITAL_SHARES.items():
            stakes = np.minimum(bets * size, _MAX_STAKE / null_means)
            log_capital = np.cumsum(np.log1p(stakes * (values - null_means)))
            capital += share * np.exp(np.minimum(log_capital, _MAX_LOG_CAPITAL))
        return bool((capital >= 1 / alpha).any())

    def is_total_below(self, threshold: float, alpha: float) -> bool:
        """Return whether the hypothesis that the population's total is at least `threshold` is rejected."""
        return self._negate_values().is_total_above(-threshold, alpha)

    def compute_lower_bound(self, alpha: float) -> float:
        """Return the lower end of the one-sided confidence sequence of the population's total."""
        rejected, accepted = (bound * self.population_size for bound in self.bounds)
        for _ in range(_BISECTION_STEPS):
            middle = (rejected + accepted) / 2
            rejected, accepted = (
                (middle, accepted) if self.is_total_above(middle, alpha) else (rejected, middle)
            )
        return rejected

    def compute_upper_bound(self, alpha: float) -> float:
        """Return the upper end of the one-sided confidence sequence of the population's total."""
        return -self._negate_values().compute_lower_bound(alpha)

    def _negate_values(self) -> SequentialSample:
        return replace(self, values=-self.values, bounds=(-self.bounds[1], -self.bounds[0]))
