"""Robust temporal feature magnitude learning (Tian et al., ICCV 2021), a method for video."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from datamodules import Bag, Task
from datamodules.ranges import Count, DropoutRate, Width
from mil_lightning.models.aggregator import Aggregator, Output
from mil_lightning.models.layers import Dropout, dense_layers

_MARGIN, _MAGNITUDE, _SMOOTH, _SPARSE = 100, 1e-4, 8e-4, 8e-3


def _convolution(inputs: int, outputs: int, dilation: int = 1, bias: bool = True) -> nn.Sequential:
    convolution = nn.Conv1d(inputs, outputs, 3, dilation=dilation, padding=dilation, bias=bias)
    return nn.Sequential(convolution, nn.ReLU(), nn.BatchNorm1d(outputs))


class Temporal(nn.Module):
    """Three dilated convolutions and a non-local block without softmax, fused and added to the input. B × D × T."""

    def __init__(self, width: int) -> None:
        super().__init__()
        quarter, eighth = max(1, width // 4), max(1, width // 8)
        self.dilated = nn.ModuleList(_convolution(width, quarter, dilation) for dilation in (1, 2, 4))
        self.reduce = nn.Conv1d(width, quarter, 1, bias=False)
        self.project = nn.Conv1d(quarter, 3 * eighth, 1)
        self.restore = nn.Sequential(nn.Conv1d(eighth, quarter, 1), norm := nn.BatchNorm1d(quarter))
        nn.init.zeros_(norm.weight)
        self.fuse = _convolution(4 * quarter, width, bias=False)

    def forward(self, sequences: Tensor) -> Tensor:
        reduced = self.reduce(sequences).relu()
        theta, phi, g = self.project(reduced).chunk(3, 1)
        # Multiplied in this order, the T × T matrix never exists. Divided first, the sum over T stays within fp16.
        root = sequences.shape[-1] ** 0.5
        distant = reduced + self.restore((g / root) @ (phi / root).mT @ theta)
        return sequences + self.fuse(torch.cat([*(branch(sequences) for branch in self.dilated), distant], 1))


class Rtfm(Aggregator):
    """A bag scores as its k patches of largest feature magnitude, which the loss makes large in positive bags only.

    Training averages each bag into segments, in file order, and needs both kinds of bag in each step
    (`sampling.classes: alternating`). Evaluation keeps bags whole.

    Args:
        k: The patches that score a bag.
        segments: The length of a bag in training.
        dropout: On the features, in the head, and on the magnitudes.
    """

    title = "robust temporal feature magnitude learning (RTFM; Tian et al. 2021)"
    needs_classes = True

    def __init__(
        self, in_features: int, task: Task, k: Count = 3, segments: Width = 32, dropout: DropoutRate = 0.7
    ) -> None:
        super().__init__(in_features, task)
        self.k, self.segments = k, segments
        self.temporal = Temporal(in_features)
        self.dropout = Dropout(dropout)
        self.head = nn.Sequential(*dense_layers(in_features, [512, 128], dropout), nn.Linear(128, len(task.findings)))

    def forward(self, bag: Bag) -> Output:
        return self.forward_step([bag])[0] if self.training else self._read(self.temporal(bag.features.T[None])[0].T)

    def forward_step(self, bags: list[Bag]) -> list[Output]:
        """Runs a step's bags together, since batch norm over one bag would remove what sets it apart."""
        sequences = torch.stack([F.adaptive_avg_pool1d(bag.features.T, self.segments) for bag in bags])
        return [self._read(sequence.T) for sequence in self.temporal(sequences)]

    def _read(self, features: Tensor) -> Output:
        features = self.dropout(features)
        logits = self.head(features).float()
        top = self.dropout(features.norm(dim=1)).topk(min(self.k, len(features))).indices
        # The logit of their mean probability.
        slide = F.logsigmoid(logits[top]).logsumexp(0) - F.logsigmoid(-logits[top]).logsumexp(0)
        internals = {"slide": slide, "scores": logits.sigmoid(), "magnitude": features[top].mean(0).norm()}
        return self.from_findings(slide, logits, internals)

    def losses(self, output: Output, target: Tensor) -> dict[str, Tensor]:
        present = self.task.presence(target)
        scores = output.internals["scores"] * present
        return {
            "slide": F.binary_cross_entropy_with_logits(output.internals["slide"], present),
            "smooth": _SMOOTH * scores.diff(dim=0).square().sum(),
            "sparse": _SPARSE * scores.norm(),
        }

    def step_losses(self, outputs: list[Output], targets: list[Tensor]) -> dict[str, Tensor]:
        magnitudes = torch.stack([output.internals["magnitude"] for output in outputs])
        positive = self.task.presence(torch.stack(targets)).any(1)
        pairs, counted = (_MARGIN - magnitudes).abs()[:, None] + magnitudes, positive[:, None] & ~positive
        magnitude = (pairs * counted).square().sum() / counted.sum().clamp(min=1)
        return super().step_losses(outputs, targets) | {"magnitude": _MAGNITUDE * magnitude}
