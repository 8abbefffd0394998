"""The LayerNorm drop-in."""

from torch import Tensor, nn

from ..engine.fusable import LAYER_NORMS
from ..ops.layer_norm import Norm, add_norm
from .drop_in import drop_in


@drop_in
class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm` on the fused kernel."""

    def forward(self, input: Tensor) -> Tensor:
        shape = tuple(self.normalized_shape)
        if input.is_nested or not shape:
            return super().forward(input)
        if input.shape[-len(shape) :] != shape:
            raise ValueError(f"input has shape {tuple(input.shape)}, expected it to end in {shape}")
        if len(shape) == 1:
            return add_norm(input, None, Norm(self.weight, self.bias, self.eps))[0]
        weight, bias = (None if t is None else t.flatten() for t in (self.weight, self.bias))
        rows = input.flatten(-len(shape))
        return add_norm(rows, None, Norm(weight, bias, self.eps))[0].view(input.shape)


LAYER_NORMS.append(LayerNorm)
