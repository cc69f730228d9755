"""Work that a frozen network can leave out, with the same features.

Layers are known by their classes' names, since their libraries are slow to import.
"""

from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from datamodules.encoders.network import PatchNetwork

_NORM_FOLLOWS_CONVOLUTION = {
    "torch.nn.modules.container.Sequential",
    *(f"timm.models.resnet.{name}" for name in ("ResNet", "BasicBlock", "Bottleneck")),
    *(f"transformers.models.resnet.modeling_resnet.{name}" for name in ("ResNetConvLayer", "ResNetShortCut")),
}
_TRANSFORMER, _BLOCK = (f"timm.models.vision_transformer.{name}" for name in ("VisionTransformer", "Block"))


def fold_batch_norms(network: nn.Module) -> None:
    """Makes a batch norm part of the convolution before it."""
    for parent in [each for each in network.modules() if _class_name(each) in _NORM_FOLLOWS_CONVOLUTION]:
        for (first, convolution), (second, norm) in pairwise(list(parent._modules.items())):
            if type(convolution) is nn.Conv2d and type(norm) is nn.BatchNorm2d and norm.track_running_stats:
                setattr(parent, first, fuse_conv_bn_eval(convolution, norm))
                setattr(parent, second, nn.Identity())


def finish_only_class_token(network: PatchNetwork) -> None:
    """After a transformer's last attention, only the class token still counts."""
    backbone = network.backbone
    if network.token_and_mean or _class_name(backbone) != _TRANSFORMER or backbone.global_pool != "token":
        return
    if _class_name(last := backbone.blocks[-1]) == _BLOCK:
        # The residual sums spread the one row over all tokens, of which the pooling takes the first.
        for layer in (last.attn.proj, last.norm2):
            layer.register_forward_pre_hook(_first_token)


def _class_name(layer: Any) -> str:
    return f"{type(layer).__module__}.{type(layer).__name__}"


def _first_token(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][:, :1]
