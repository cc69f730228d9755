"""The fully supervised patch classifier: the ceiling that methods on slide labels are held against."""

from torch import Tensor, nn
from torch.nn import functional as F

from datamodules import Bag, Task
from mil_lightning.models.aggregator import Aggregator, Output


class PatchClassifier(Aggregator):
    """A linear layer on each patch, trained on outlines. A slide scores as its most positive patch.

    In each slide, a finding's true patches together weigh as much as its other patches. With `PatchClips` the encoder
    trains too.
    """

    title = "a linear patch classifier that learned from outlines, and scored a slide by its highest patch"
    needs_patch_labels = True

    def __init__(self, in_features: int, task: Task) -> None:
        super().__init__(in_features, task)
        self.head = nn.Linear(in_features, len(task.findings))

    def forward(self, bag: Bag) -> Output:
        logits = self.head(bag.features)
        labels = {} if bag.patch_labels is None else {"labels": self.task.of_findings(bag.patch_labels)}
        return self.from_findings(logits.amax(0), logits, {"logits": logits, **labels})

    def losses(self, output: Output, target: Tensor) -> dict[str, Tensor]:
        logits, labels = output.internals["logits"], output.internals["labels"]
        weights = sum((labels == value) / (labels == value).sum(0).clamp(min=1) for value in (0, 1))
        losses = F.binary_cross_entropy_with_logits(logits, (labels == 1).to(logits.dtype), reduction="none")
        return {"patch": (losses * weights).sum(0).mean()}
