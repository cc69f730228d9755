"""VINO's two branches. Both speak of findings: the classes that a patch can show."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from datamodules import Task
from mil_lightning.models.layers import log_mean_exp


def evidence(logits: Tensor, task: Task) -> Tensor:
    """… × classes to … × findings: each finding's logit against the negative class, if there is one."""
    if task.negative is None:
        return logits
    return task.of_findings(logits) - logits[..., task.classes.index(task.negative), None]


class BagBranch(nn.Module):
    """Each class has its own MLP, which turns that class's token into one score."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width // 2), nn.ReLU(), nn.Linear(width // 2, 1)) for _ in range(classes)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        """… × classes × D to … × classes."""
        return torch.cat([head(token) for head, token in zip(self.heads, tokens.unbind(-2), strict=True)], -1)


class InstanceBranch(nn.Module):
    """A head on the contextual features, taught by their dot products with their clip's tokens."""

    def __init__(self, width: int, findings: int) -> None:
        super().__init__()
        self.head = nn.Linear(width, findings)

    def forward(self, contextual: Tensor) -> Tensor:
        return self.head(contextual)

    @staticmethod
    def losses(logits: Tensor, teacher: Tensor, affinity: Tensor, present: Tensor) -> dict[str, Tensor]:
        """`logits`, the `teacher`'s probabilities and `affinity` are N × findings. `present` are the slide's findings.

        Nothing in the published loss fixes the sign of the affinity, so heatmaps come out inverted on many seeds. Two
        anchors fix it: a slide without a finding has no patch of it, and its strongest affinity predicts the label.
        """
        pseudo_labels = teacher.detach() * present
        return {
            "instance": F.binary_cross_entropy_with_logits(logits, pseudo_labels),
            "anchor": F.binary_cross_entropy_with_logits(log_mean_exp(affinity), present),
        }
