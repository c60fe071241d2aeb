"""Muon for matrices and Adam for vectors, in float32.

PyTorch's Muon works in bfloat16, which most CPUs lack. Its Adam passes numbers that change with
each step, and for a card each new number can be a new compilation.
"""

from collections import defaultdict

import torch
from torch import Tensor

_MOMENTUM, _SQUARES = 0.9, 0.95
_WEIGHT_DECAY = 0.2  # Keeps the steps from shrinking against the weights in a long run.
# The quintic of Jordan et al., "Muon: an optimizer for hidden layers in neural networks".
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


class Optimiser:
    def __init__(self, parameters: dict[str, Tensor]) -> None:
        self._parameters = parameters
        self.state: dict[str, dict[str, Tensor]] = defaultdict(dict)

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for name, parameter in self._parameters.items():
            direction = (_muon if parameter.dim() == 2 else _adam)(parameter, self.state[name])
            parameter.sub_(direction * torch.tensor(rate).to(parameter.device))


def _muon(matrix: Tensor, state: dict[str, Tensor]) -> Tensor:  # [m, n] -> [m, n]
    """The orthogonalised momentum, sized so that Adam's learning rates apply."""
    assert matrix.grad is not None
    if not state:
        state["momentum"] = torch.zeros_like(matrix)
    momentum = state["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM)
    direction = _orthogonalise(matrix.grad.lerp(momentum, _MOMENTUM))
    return direction * (0.2 * max(matrix.shape) ** 0.5) + matrix * _WEIGHT_DECAY


def _adam(vector: Tensor, state: dict[str, Tensor]) -> Tensor:  # [n] -> [n]
    assert vector.grad is not None
    if not state:
        state["step"] = vector.new_zeros(())
        state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(vector), torch.zeros_like(vector)
    step = state["step"].add_(1)
    mean = state["exp_avg"].lerp_(vector.grad, 1 - _MOMENTUM) / (1 - _MOMENTUM**step)
    square = state["exp_avg_sq"].lerp_(vector.grad.square(), 1 - _SQUARES) / (1 - _SQUARES**step)
    return mean / (square.sqrt() + 1e-8)


def _orthogonalise(matrix: Tensor) -> Tensor:  # [m, n] -> [m, n]
    """Bring every singular value near 1 by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    a, b, c = _COEFFICIENTS
    matrix = matrix / matrix.norm().clamp_min(1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
