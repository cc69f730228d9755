"""Double-tier feature distillation (Zhang et al., CVPR 2022)."""

from typing import Literal

import torch
from torch import Tensor, nn

from datamodules import Bag, Task
from datamodules.ranges import Few, Width
from mil_lightning.models.aggregator import Aggregator, Output
from mil_lightning.models.layers import Attention, dense_layers


class Dtfd(Aggregator):
    """Tier 1 classifies random pseudo-bags under the slide's label. Tier 2 classifies what they pass on.

    No gradient flows from tier 2 into tier 1, so one Adam does what the paper's two do. The patch score is
    softmax(W · aᵢhᵢ).

    Args:
        pseudo_bags: How many the bag is shuffled into.
        distil: Each passes on its pooled vector, its most positive patch, or that and its least positive one.
        width: The patches' width.
    """

    title = "double-tier feature distillation (DTFD-MIL; Zhang et al. 2022)"

    def __init__(
        self,
        in_features: int,
        task: Task,
        pseudo_bags: Few = 4,
        distil: Literal["pooled", "max", "max_min"] = "pooled",
        width: Width = 512,
    ) -> None:
        super().__init__(in_features, task)
        self.pseudo_bags, self.distil = pseudo_bags, distil
        self.embed = dense_layers(in_features, [width], 0, bias=False)
        self.attention, self.second_attention = Attention(width, 128), Attention(width, 128)
        self.head, self.second_head = nn.Linear(width, self.classes), nn.Linear(width, self.classes)

    def forward(self, bag: Bag) -> Output:
        order = self.shuffled(len(bag.features), bag.features.device)
        patches = self.embed(bag.features.index_select(0, order))
        count = min(self.pseudo_bags, len(order))
        pooled, passed, scores = [], [], []
        for part, logits in zip(patches.tensor_split(count), self.attention(patches).tensor_split(count), strict=True):
            attention = logits.softmax(0)
            pooled.append(attention[:, 0] @ part)
            scores.append(self.probabilities((attention * (part @ self.head.weight.T)).detach().float()))
            positive = self.task.of_findings(scores[-1]).amax(1)
            extremes = part[torch.stack([positive.argmax(), positive.argmin()])]
            passed.append({"pooled": pooled[-1][None], "max": extremes[:1], "max_min": extremes}[self.distil])
        distilled = torch.cat(passed).detach()
        slide = self.second_attention(distilled)[:, 0].softmax(0) @ distilled
        internals = {"first_tier": self.head(torch.stack(pooled)), "pooled": slide}
        return Output(self.second_head(slide), torch.cat(scores)[order.argsort()], internals=internals)

    def losses(self, output: Output, target: Tensor) -> dict[str, Tensor]:
        return super().losses(output, target) | {"pseudo_bag": self.class_loss(output.internals["first_tier"], target)}
