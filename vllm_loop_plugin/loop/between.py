"""What several families run between two passes."""

from torch import Tensor, nn


class NormBetweenPasses(nn.Module):
    """Applies the final norm. Its output is the whole residual stream of the next pass."""

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, hidden_states: Tensor, residual: Tensor) -> tuple[Tensor, None]:
        return self.norm(hidden_states, residual)[0], None
