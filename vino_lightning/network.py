"""VINO as an aggregator."""

from typing import Literal

import torch
from torch import Tensor

from datamodules import Bag, Task, UserError
from mil_lightning.aggregator import Aggregator, Output, log_mean_exp
from mil_lightning.layers import dense_layers
from vino_lightning.branches import BagBranch, InstanceBranch, evidence
from vino_lightning.clips import Clips
from vino_lightning.transformer import ClipTransformer

# In evaluation, so that the work stays in a CPU's cache.
_CLIPS_AT_ONCE = 64


class VinoNetwork(Aggregator):
    """Clips of patches, a token per class and clip, and a bag branch and an instance branch on top.

    Args:
        clips: `spatial` groups neighbours, `random` any patches.
        clip_side: A clip holds up to `clip_side` × `clip_side` patches.
        width: The transformer's width.
        heads: Its attention heads.
        dropout: On the patch embeddings and the attention's output.
        pooling: `tokens` averages each class's token over the clips and scores the average, as published. `scores`
            scores each clip and takes a soft maximum, so that a small lesion is not diluted.
        views: Ways of cutting the slide into clips that evaluation averages. With more than one, training cuts it anew
            at every step.
        blend: The weight of the clip's score in a patch's score. The rest is the instance head's.
        instance_weight: The weight of the instance branch's losses.
    """

    def __init__(
        self,
        in_features: int,
        task: Task,
        clips: Literal["spatial", "random"] = "spatial",
        clip_side: int = 4,
        width: int = 256,
        heads: int = 4,
        dropout: float = 0.25,
        pooling: Literal["scores", "tokens"] = "scores",
        views: int = 4,
        blend: float = 0.5,
        instance_weight: float = 1.0,
    ) -> None:
        super().__init__(in_features, task)
        if min(clip_side, views, heads) < 1 or width % heads:
            raise UserError("VINO needs clip_side, views and heads of 1 or more, and a width that its heads divide.")
        self.grouping, self.clip_side, self.pooling, self.views = clips, clip_side, pooling, views
        self.blend, self.instance_weight = blend, instance_weight
        self.self_training = 0.0
        """Set by `Vino` once the encoder trains."""
        self.embed = dense_layers(in_features, [width], dropout)
        self.transformer = ClipTransformer(width, heads, self.classes, dropout)
        self.bag_branch = BagBranch(width, self.classes)
        self.instance_branch = InstanceBranch(width, len(task.findings))

    def forward(self, bag: Bag) -> Output:
        patches = self.embed(bag.features)
        projected, count = self.transformer.project(patches), 1 if self.training else self.views
        views = [self._view(patches, projected, self._clips(bag, view)) for view in range(count)]
        slide, clip, instance, affinity = (torch.stack(parts).mean(0) for parts in zip(*views, strict=True))
        blended = torch.lerp(instance.float(), clip.float(), self.blend)
        return self.from_findings(slide, blended, {"instance": instance, "affinity": affinity, "clip": clip})

    def _clips(self, bag: Bag, view: int) -> Clips:
        side = self.clip_side
        if self.grouping == "random":
            return Clips.from_keys(self.shuffled(len(bag.features), bag.features.device, view) // side**2)
        if (cells := bag.cells) is None:
            raise UserError(f"{bag.name} has no patch coordinates. Use --model.aggregator.clips random.")
        if self.training and self.views > 1:
            return Clips.spatial(cells, side, torch.randint(side, (2,)))
        return Clips.spatial(cells, side, torch.tensor([view, view + view // side]) % side)

    def _view(self, patches: Tensor, projected: Tensor, clips: Clips) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Evidence for each finding: of the slide, and per patch of its clip, the instance head and the affinity."""
        count = len(clips.filled)
        step = count if self.training or not patches.is_cpu else _CLIPS_AT_ONCE
        parts = []
        for part in (slice(start, start + step) for start in range(0, count, step)):
            tokens, contextual = self.transformer(
                clips.pack(patches, part), clips.pack(projected, part), clips.filled[part]
            )
            # A copy, since the view would keep the whole part in memory.
            parts.append((tokens.contiguous(), self.instance_branch(contextual), contextual @ tokens.mT))
        tokens, instance, products = map(torch.cat, zip(*parts, strict=True))
        clip = evidence(self.bag_branch(tokens), self.task).index_select(0, clips.clip)
        # Pooled over patches, so that a sliver of a clip at the tissue's edge counts less than a whole one.
        slide = log_mean_exp(clip) if self.pooling == "scores" else evidence(self.bag_branch(tokens.mean(0)), self.task)
        affinity = evidence(clips.unpack(products) / tokens.shape[-1] ** 0.5, self.task)
        return slide, clip, clips.unpack(instance), affinity

    def losses(self, output: Output, target: Tensor) -> dict[str, Tensor]:
        internals, present = output.internals, target[self.task.findings]
        teacher = internals["affinity"].sigmoid() * (internals["clip"].sigmoid() if self.self_training else 1)
        instance = self.instance_branch.losses(internals["instance"], teacher, internals["affinity"], present)
        instance["instance"] = instance["instance"] * (self.self_training or 1)
        return super().losses(output, target) | {name: self.instance_weight * loss for name, loss in instance.items()}
