"""The Muon optimiser in float32. PyTorch's own works in bfloat16, which most CPUs lack."""

from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.2  # Keeps the steps from shrinking against the weights in a long run.
# The quintic of Jordan et al., "Muon: an optimizer for hidden layers in neural networks".
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


class Muon(torch.optim.Optimizer):
    """Steps along the orthogonalised momentum, sized so that AdamW's learning rates apply."""

    def __init__(self, matrices: Iterable[Tensor], lr: float) -> None:
        super().__init__(matrices, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for matrix in group["params"]:
                state = self.state[matrix]
                if not state:
                    state["momentum"] = torch.zeros_like(matrix)
                momentum = state["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM)
                direction = _orthogonalise(matrix.grad.lerp(momentum, _MOMENTUM))
                change = direction * (0.2 * max(matrix.shape) ** 0.5) + matrix * _WEIGHT_DECAY
                # As a tensor, or each new rate could be a new compilation.
                matrix.sub_(change * torch.tensor(group["lr"]).to(matrix.device))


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
