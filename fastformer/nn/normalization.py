"""The LayerNorm drop-in."""

from torch import Tensor, nn

from ..compat import weight_and_bias
from ..engine.fusable import LAYER_NORMS
from ..ops import routing
from ..ops.layer_norm import Norm, add_norm, hand_off_reason
from ..reference.layer_norm import normalize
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
        weight, bias = weight_and_bias(self)
        if len(shape) == 1:
            # Ahead of the op's own checks, which cost more than torch's whole call.
            if reason := hand_off_reason(input, weight, bias):
                routing.note("add_norm", "reference", reason)
                return normalize(input, weight, bias, self.eps)
            return add_norm(input, None, Norm(weight, bias, self.eps))[0]
        weight, bias = (None if t is None else t.flatten() for t in (weight, bias))
        rows = input.flatten(-len(shape))
        return add_norm(rows, None, Norm(weight, bias, self.eps))[0].view(input.shape)


LAYER_NORMS.append(LayerNorm)
