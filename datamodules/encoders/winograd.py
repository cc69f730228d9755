"""3 × 3 convolutions with a quarter of the multiplications (F(4 × 4, 3 × 3) of Lavin and Gray 2016).

In float32 a CPU's convolutions already run at its peak, so only fewer operations are faster. oneDNN has no such kernel.
"""

from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_STEP, _SIDE = 4, 6
_LEAST_CHANNELS, _LEAST_SIDE = 64, 6
# The tiles of this many values stay in the cache, and this many tiles make a product worth reading the kernels for.
_VALUES_AT_ONCE, _LEAST_TILES = 2**18, 64


def _transforms() -> tuple[Tensor, Tensor, Tensor]:
    """For a tile, a kernel and their product: a polynomial is known by its values at five points and at infinity."""
    points = torch.tensor([0, 1, -1, 2, -2], dtype=torch.float64)

    def values(terms: int) -> Tensor:
        return torch.cat([torch.linalg.vander(points, N=terms), torch.eye(terms, dtype=torch.float64)[-1:]])

    return values(_SIDE).inverse().T.float(), values(3).float(), values(_STEP).T.float()


def use_winograd(network: nn.Module) -> None:
    """Changes how the layers that gain by it compute. The network must be frozen, in float32 and on the CPU."""
    for layer in network.modules():
        if (
            type(layer) is nn.Conv2d
            and (layer.kernel_size, layer.stride, layer.padding, layer.dilation) == ((3, 3), (1, 1), (1, 1), (1, 1))
            and (layer.groups, layer.padding_mode) == (1, "zeros")
            and min(layer.in_channels, layer.out_channels) >= _LEAST_CHANNELS
        ):
            layer.forward = _Convolution(layer)  # type: ignore[method-assign, assignment]


class _Convolution:
    def __init__(self, layer: nn.Conv2d) -> None:
        self.weight, self.bias = layer.weight, layer.bias
        self.to_tiles, self.to_kernels, self.from_tiles = _transforms()

    @cached_property
    def kernels(self) -> Tensor:
        """36 × in × out: four times the size of the weights."""
        weights = self.weight.detach().permute(2, 3, 1, 0)
        return _on_both_axes(self.to_kernels, weights).view(_SIDE**2, *weights.shape[2:])

    def __call__(self, maps: Tensor) -> Tensor:
        count, channels, height, width = maps.shape
        if min(height, width) < _LEAST_SIDE:
            return F.conv2d(maps, self.weight, self.bias, padding=1)
        down, across = -(-height // _STEP), -(-width // _STEP)
        margins = (0, 0, 1, _STEP * across + 1 - width, 1, _STEP * down + 1 - height)
        at_once = max(_VALUES_AT_ONCE // (channels * height * width), -(-_LEAST_TILES // (down * across)))
        whole = maps.new_empty(count, down, _STEP, across, _STEP, len(self.weight))
        for part, place in zip(maps.permute(0, 2, 3, 1).split(at_once), whole.split(at_once), strict=True):
            tiles = F.pad(part, margins).unfold(1, _SIDE, _STEP).unfold(2, _SIDE, _STEP).permute(4, 5, 0, 1, 2, 3)
            products = _on_both_axes(self.to_tiles, tiles).view(_SIDE**2, -1, channels) @ self.kernels
            squares = _on_both_axes(self.from_tiles, products).view(_STEP, _STEP, len(part), down, across, -1)
            place.copy_(squares.permute(2, 3, 0, 4, 1, 5))
        whole = whole.flatten(3, 4).flatten(1, 2)[:, :height, :width]
        return (whole.contiguous() if self.bias is None else whole + self.bias).permute(0, 3, 1, 2)


def _on_both_axes(transform: Tensor, tiles: Tensor) -> Tensor:
    """Transforms the two leading axes."""
    after, before = transform.shape
    return transform @ (transform @ tiles.reshape(before, -1)).view(after, before, -1)
