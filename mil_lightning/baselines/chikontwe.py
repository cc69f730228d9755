"""MIL with center embeddings (Chikontwe et al., MICCAI 2020)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from datamodules import Bag, Task
from datamodules.ranges import Count, Width
from mil_lightning.models.aggregator import Aggregator, Output


class Chikontwe(Aggregator):
    """The k most positive patches of every slide, negative ones too, take its label.

    The loss is CE(those patches) + CE(bag) + mean ‖ê − c‖², with unit embeddings ê and a learned centre c per class.
    The bag is the mean of their embeddings; the paper's convolutions over the encoder's inner maps are left out.

    Args:
        k: The patches kept of each slide.
        width: The embedding's width.
    """

    title = "multiple-instance learning with center embeddings (Chikontwe et al. 2020)"
    needs_classes = True

    def __init__(self, in_features: int, task: Task, k: Count = 32, width: Width = 512) -> None:
        super().__init__(in_features, task)
        self.k = k
        self.embed = nn.Linear(in_features, width)
        self.patch_head = nn.Linear(width, self.classes)
        self.bag_head = nn.Linear(width, self.classes)
        self.centres = nn.Parameter(F.normalize(torch.randn(self.classes, width)))

    def forward(self, bag: Bag) -> Output:
        embeddings = self.embed(bag.features)
        logits = self.patch_head(embeddings)
        scores = self.probabilities(logits.float())
        top = self.task.of_findings(scores).amax(1).topk(min(self.k, len(scores))).indices
        kept = embeddings[top]
        return Output(self.bag_head(kept.mean(0)), scores, internals={"logits": logits[top], "embeddings": kept})

    def losses(self, output: Output, target: Tensor) -> dict[str, Tensor]:
        # A slide of several classes aims at the mean of their centres, and one of none at the origin.
        centre = target @ self.centres / target.sum().clamp(min=1)
        return super().losses(output, target) | {
            "patch": self.class_loss(output.internals["logits"], target),
            "centre": (F.normalize(output.internals["embeddings"]) - centre).square().sum(1).mean(),
        }
