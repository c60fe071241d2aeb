"""Learning what each part of a step costs from the times of whole steps, on a drifting device."""

import math
from collections.abc import Hashable

import numpy as np

# These are standard deviations on a busy machine, as shares of a step's time.
_NOISE = 0.065  # of one timing
_DRIFT, _MOST_DRIFT = 0.04, 0.15  # of the device's speed: in one step, and in any number
_QUIETEST, _NOISIEST = 0.02, 1.5  # A device has between these multiples of those variances.
# Each step takes the doubt about a price this share of the way back to what it was at first.
_FORGETTING = 5e-5
_AFTER_A_CHANGE = 0.5  # So much is forgotten at once when the costs have plainly changed.
_OUTLIER = 4  # standard deviations
_LEAST_SCALE = 0.05


class Prices:
    """A Kalman filter for `seconds = pace * (amounts @ prices)`.

    The pace is common to all plans, and may change quickly, as when a neighbour loads the machine.
    Prices change slowly. So a slow moment does not count against the plan that ran in it.
    """

    def __init__(self) -> None:
        self._indices: dict[Hashable, int] = {}
        # Entry 0 is the logarithm of the pace, and the rest are prices.
        self._mean, self._first_mean, self._first_variance = np.zeros((3, 1))
        self._covariance = np.zeros((1, 1))
        self.num_changes = 0  # times that it has found the device to be another than it knew
        self.is_surprised = False  # whether the next timing is to tell a hiccup from a change
        self._noisiness = 1.0  # The share of those variances that this device has shown.

    def index(self, name: Hashable, belief: float, doubt: float) -> int:
        """The place of a price among the amounts. The first call for a name sets its prior."""
        if name not in self._indices:
            self._indices[name] = len(self._mean)
            self._mean = np.append(self._mean, belief)
            self._first_mean = np.append(self._first_mean, belief)
            self._first_variance = np.append(self._first_variance, doubt**2)
            self._covariance = np.pad(self._covariance, (0, 1))
            self._covariance[-1, -1] = doubt**2
        return self._indices[name]

    def __len__(self) -> int:
        return len(self._mean)

    def cost(self, amounts: np.ndarray) -> np.ndarray:  # [..., n] -> [...] without the pace
        return np.maximum(amounts @ self._mean, 0)

    def doubt(self, amounts: np.ndarray) -> np.ndarray:  # [..., n] -> [...]
        """The standard deviation of that cost."""
        return np.sqrt(np.abs((amounts @ self._covariance * amounts).sum(-1)))

    def observe(
        self, amounts: np.ndarray, seconds: np.ndarray, num_steps: int, is_same_plan: bool
    ) -> None:
        """Learn from a step's phases, [phases, n] and [phases], so many steps after the last."""
        amounts = np.pad(amounts, ((0, 0), (0, len(self) - amounts.shape[1])))
        drift = min(_DRIFT**2 * num_steps, _MOST_DRIFT**2)
        self._forget(_FORGETTING * num_steps, self._noisiness * drift)
        errors, slopes, variances = self._predict(amounts, seconds)
        scores = errors / np.sqrt(variances.diagonal())
        # One outlier may be a hiccup, which makes a step slow but never quick. Others are a change.
        is_slow = scores.max() > _OUTLIER
        # Half the time is as far off as twice the time.
        shrinkage = 1 - errors[0] * math.exp(self._mean[0]) / seconds[0]
        is_quick = scores.min() * max(shrinkage, 1) < -_OUTLIER
        self.is_surprised = is_slow and not self.is_surprised and self.num_changes > 0
        if self.is_surprised:
            return
        if is_slow or is_quick or not self.num_changes:
            self.num_changes += 1
            self._forget(_AFTER_A_CHANGE, 0)
            # A price that has moved far from the first belief may have moved back.
            moved = np.append(0, (self._mean - self._first_mean)[1:])
            self._covariance += np.diag(_AFTER_A_CHANGE * moved**2)
            if is_same_plan:  # Nothing shows what has changed, until another plan has run.
                self._mean[0] = math.log(seconds[0] / max(amounts[0] @ self._mean, 0.1))
                self._covariance[0, 0] += 1
            errors, slopes, variances = self._predict(amounts, seconds)
        else:
            noisiness = self._noisiness * (0.9 + 0.1 * scores[0] ** 2)
            self._noisiness = min(max(noisiness, _QUIETEST), _NOISIEST)

        covariances = self._covariance @ slopes.T
        gains = covariances @ np.linalg.inv(variances)
        self._mean += gains @ errors
        left = self._covariance - gains @ covariances.T
        self._covariance = (left + left.T) / 2  # Rounding errors would otherwise grow.

    def rescale(self, amounts: np.ndarray) -> None:  # [n] of a plain step
        """Only pace times prices shows, but a new part's prior assumes that these cost about 1."""
        size = len(amounts)
        scale = (amounts @ self._mean[:size]) / (amounts @ self._first_mean[:size])
        if scale < _LEAST_SCALE:  # Stalls have left it nothing that is worth keeping.
            self._mean[1:] = self._first_mean[1:]
            self._forget(1, 1)
        elif not 0.5 < scale < 2:
            factors = np.append(1, np.full(len(self) - 1, 1 / scale))
            self._mean = self._mean * factors + math.log(scale) * (np.arange(len(self)) == 0)
            self._covariance *= np.outer(factors, factors)

    def _predict(self, amounts: np.ndarray, seconds: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the errors [phases], their slopes [phases, n], and their covariance."""
        costs, slopes = amounts @ self._mean, amounts.copy()
        measured = seconds / math.exp(self._mean[0])
        slopes[:, 0] = costs
        noise = self._noisiness * (_NOISE * (np.abs(costs) + 0.05 * measured.sum())) ** 2
        return measured - costs, slopes, slopes @ self._covariance @ slopes.T + np.diag(noise)

    def _forget(self, share: float, pace_variance: float) -> None:
        share = min(share, 1)
        self._covariance = (1 - share) * self._covariance + np.diag(share * self._first_variance)
        self._covariance[0, 0] += pace_variance
