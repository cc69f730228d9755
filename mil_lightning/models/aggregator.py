"""The interface of every method: a bag in, slide logits and patch scores out."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from datamodules import Bag, Task, UserError
from datamodules.devices import send
from mil_lightning.models.pilot.survey import Pilot


@dataclass
class Output:
    """What an aggregator returns for one bag."""

    logits: Tensor
    """One per class."""
    scores: Tensor
    """N × classes, or N × 1 where all classes share them."""
    maps: dict[str, Tensor] = field(default_factory=dict)
    """Further heatmaps by name, N values each."""
    internals: dict[str, Tensor] = field(default_factory=dict)
    """Whatever the aggregator's own losses need."""
    evidence: Tensor | None = None
    """From a method whose scores are attention, in evaluation: N × classes, the logits of each patch by itself."""


class Aggregator(nn.Module):
    """A plain network over one bag of N patches.

    Args:
        in_features: The width of a patch's feature, which follows from the encoders.
        task: The classes, which follow from the labels.
    """

    title = ""
    """The method's name in a paper, with its citation. Left empty, it is the class's name."""
    score_kind: Literal["probability", "attention"] = "probability"
    """Attention sums to 1 over a bag's patches."""
    needs_patch_labels = False
    """Training bags then carry `patch_labels`."""
    needs_classes = False
    """It cannot serve survival, regression or ordinal grades."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        made = super().__new__(cls)
        vars(made)["_given"] = args, kwargs
        return made

    def __init__(self, in_features: int, task: Task) -> None:
        super().__init__()
        if not task.has_classes and (self.needs_classes or self.needs_patch_labels):
            raise UserError(
                f"{type(self).__name__} learns what each class's patches look like, so it cannot serve "
                f"{task.describe()}. Take another method, such as vino or abmil."
            )
        self.task = task
        self.classes = len(task.classes)

    def arguments(self) -> dict[str, Any]:
        """The options that it was made with, and the defaults of the others. Checkpoints hold them."""
        args, kwargs = vars(self)["_given"]
        bound = inspect.signature(type(self).__init__).bind(self, *args, **kwargs)
        bound.apply_defaults()
        options = dict(list(bound.arguments.items())[3:])  # after self, in_features and task
        passed_on = (name for name in options if bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD)
        for name in list(passed_on):
            options |= options.pop(name)
        return options

    @classmethod
    def describe(cls, options: Mapping[str, Any]) -> str:
        """Words that follow "The model was", with the options that differ from their defaults."""
        defaults = {name: each.default for name, each in inspect.signature(cls.__init__).parameters.items()}
        changed = [
            f"{name.replace('_', ' ')} = {value}" for name, value in options.items() if value != defaults.get(name)
        ]
        return (vars(cls).get("title") or cls.__name__) + (f", with {', '.join(changed)}" if changed else "")

    def start_from(self, pilot: Pilot) -> None:
        """Called once in each fold, before training. Override it to use what the pilot finds."""

    def on_step(self, done: int) -> None:
        """Called on all ranks before each update of the weights, with the number of those before. For statistics."""

    def fitted_settings(self) -> dict[str, float]:
        """What it took from the fold's slides, for the run's outputs."""
        return {}

    def forward(self, bag: Bag) -> Output:
        raise NotImplementedError

    def forward_step(self, bags: list[Bag]) -> list[Output]:
        """The bags of one training step. Override it for layers that must see them together."""
        return [self(bag) for bag in bags]

    def losses(self, output: Output, target: Tensor) -> dict[str, Tensor]:
        """One bag's losses by name, already weighted. Training minimises their sum."""
        return {"slide": self.class_loss(output.logits, target)}

    def step_losses(self, outputs: list[Output], targets: list[Tensor]) -> dict[str, Tensor]:
        """The mean over a step's bags. Override it for a loss that compares bags."""
        each = [self.losses(output, target) for output, target in zip(outputs, targets, strict=True)]
        return each[0] if len(each) == 1 else {name: torch.stack([e[name] for e in each]).mean() for name in each[0]}

    def class_loss(self, logits: Tensor, target: Tensor, reduce: bool = True) -> Tensor:
        """The task's loss for each row of logits (… × classes), or its mean."""
        losses = self.task.losses(logits, target)
        return losses.mean() if reduce else losses

    def probabilities(self, logits: Tensor) -> Tensor:
        """Patch scores from their logits. For a task with one number, they stay signed."""
        return self.task.patch_scores(logits)

    def evidence(self, head: Callable[[Tensor], Tensor], patches: Tensor) -> Tensor | None:
        """What the slide's head makes of each patch by itself. Training does without."""
        return None if self.training else head(patches)

    def from_findings(self, slide: Tensor, patches: Tensor, internals: dict[str, Tensor]) -> Output:
        """The output of a method that has a logit for each finding. The negative class gets what they leave."""
        shown = self.task.finding_scores(patches.float())
        if self.task.negative is None:
            return Output(slide, shown, internals=internals)
        at = self.task.classes.index(self.task.negative)
        logits = torch.cat([slide[:at], slide.new_zeros(1), slide[at:]])
        scores = torch.cat([shown[:, :at], 1 - shown.amax(1, keepdim=True), shown[:, at:]], 1)
        return Output(logits, scores, internals=internals)

    def shuffled(self, count: int, device: torch.device, view: int = 0) -> Tensor:
        """A random order of patches, which in evaluation is the same each time."""
        generator = None if self.training else torch.Generator().manual_seed(view)
        return send(torch.randperm(count, generator=generator), device)


AggregatorFactory = Callable[[int, Task], Aggregator]
