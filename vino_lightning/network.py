"""VINO as an aggregator."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from datamodules import Bag, Task, UserError
from datamodules.ranges import DropoutRate, Few, NotNegative, Share, Width
from mil_lightning.models.aggregator import Aggregator, Output
from mil_lightning.models.layers import Dropout, dense_layers, log_mean_exp
from mil_lightning.models.pilot.survey import Pilot
from vino_lightning.branches import BagBranch, InstanceBranch, evidence
from vino_lightning.clips import Clips
from vino_lightning.fitted import Evidence, FittedPooling
from vino_lightning.transformer import ClipTransformer

# In evaluation, so that the work stays in a CPU's cache.
_CLIPS_AT_ONCE = 64
_MOMENTUM = 0.01


class VinoNetwork(Aggregator):
    """Clips of patches, a token per class and clip, and a bag branch and an instance branch on top.

    Args:
        clips: `spatial` groups neighbours, `random` any patches.
        clip_side: A clip holds up to `clip_side` × `clip_side` patches.
        width: The transformer's width.
        heads: Its attention heads.
        dropout: On the patch embeddings and the attention's output. The fitted form drops input features too.
        pooling: `tokens` averages each class's token over the clips and scores the average, as published. `scores`
            scores each clip and takes a soft maximum, so that a small lesion is not diluted. `fitted` does that too,
            and takes from the training slides how sharply to pool, how much neighbours count, and where to start.
        views: Ways of cutting the slide into clips that evaluation averages. With more than one, training cuts it anew
            at every step.
        blend: The weight of the clip's score in a patch's score. The rest is the instance branch's. The fitted form
            lowers it where neighbours count less.
        instance_weight: The weight of the instance branch's losses.
    """

    title = "VINO (Ma et al. 2024)"

    def __init__(
        self,
        in_features: int,
        task: Task,
        clips: Literal["spatial", "random"] = "spatial",
        clip_side: Few = 4,
        width: Width = 128,
        heads: Few = 4,
        dropout: DropoutRate = 0.25,
        pooling: Literal["fitted", "scores", "tokens"] = "fitted",
        views: Few = 4,
        blend: Share = 0.5,
        instance_weight: NotNegative = 1.0,
    ) -> None:
        super().__init__(in_features, task)
        if width % heads or width < 2:
            raise UserError(f"VINO's width is {width}, and must be 2 or more and a multiple of its {heads} heads.")
        self.grouping, self.clip_side, self.pooling, self.views = clips, clip_side, pooling, views
        self.blend, self.instance_weight = blend, instance_weight
        self.self_training = 0.0
        """Set by `Vino` once the encoder trains."""
        self.embed = dense_layers(in_features, [width], dropout)
        self.transformer = ClipTransformer(width, heads, self.classes, dropout)
        self.bag_branch = BagBranch(width, self.classes)
        self.instance_branch = InstanceBranch(width, len(task.findings))
        self.fitted = FittedPooling(in_features, width, task, blend) if pooling == "fitted" else None
        self.input_dropout = Dropout(0)
        self.register_load_state_dict_post_hook(VinoNetwork._set_input_dropout)

    @classmethod
    def describe(cls, options: Mapping[str, Any]) -> str:
        side, stated = options["clip_side"], ("clips", "clip_side", "width", "heads", "pooling")
        clips = f"{side} × {side} neighbouring" if options["clips"] == "spatial" else f"{side**2} random"
        pooling = {
            "tokens": "The class tokens were averaged over the clips, as published",
            "scores": "Unlike in the publication, the clips' scores were pooled by a soft maximum",
            "fitted": "Unlike in the publication, scores were pooled by a soft maximum. A linear model, "
            "cross-validated on the training slides, set its sharpness and the weight of neighbours, and had a share "
            "in the slide's score",
        }[options["pooling"]]
        return (
            f"{super().describe({name: value for name, value in options.items() if name not in stated})}, on clips of "
            f"{clips} patches, in a transformer of width {options['width']} with {options['heads']} heads. {pooling}"
        )

    def start_from(self, pilot: Pilot) -> None:
        if self.fitted is not None:
            self.fitted.pilot.fit(pilot.survey(with_neighbours=self.grouping == "spatial"))
            self._set_input_dropout()

    def _set_input_dropout(self, *_: object) -> None:
        """A single patch is soon memorised, and a neighbourhood less so."""
        if self.fitted is not None and self.fitted.pilot.directions.any():
            self.input_dropout.p = min(0.5, self.transformer.dropout.p * (2 - 1.6 * self.fitted.pilot.context.item()))

    def on_step(self, done: int) -> None:
        if self.fitted is not None:
            self.fitted.follow(max(_MOMENTUM, 4 / (done + 10)))

    def fitted_settings(self) -> dict[str, float]:
        if self.fitted is None:
            return {}
        pilot = self.fitted.pilot
        found = {
            "context": pilot.context,
            "sharpness": pilot.network_sharpness.mean(),
            "pilot_weight": pilot.trust.mean(),
        }
        return {name: round(value.item(), 3) for name, value in found.items()}

    def forward(self, bag: Bag) -> Output:
        if self.grouping == "spatial" and bag.coords is None:
            raise UserError(f"{bag.name} has no patch coordinates. Use --model.aggregator.clips random.")
        features = bag.features
        if self.fitted is not None:
            features, opinion = self.fitted.pilot(features, bag.cells if self.grouping == "spatial" else None)
        patches = self.embed(self.input_dropout(features))
        projected, count = self.transformer.project(patches), 1 if self.training else self.views
        views = [self._view(patches, projected, self._clips(bag, view).to(patches.device)) for view in range(count)]
        slide, *per_patch = (torch.stack(parts).float().mean(0) for parts in zip(*views, strict=True))
        branches = Evidence(*per_patch)
        if self.fitted is None:
            return self.from_findings(slide, torch.lerp(branches.instance, branches.clip, self.blend), vars(branches))
        slide, scores, internals = self.fitted(patches, branches, opinion)
        return self.from_findings(slide, scores, vars(branches) | internals)

    def _clips(self, bag: Bag, view: int) -> Clips:
        """On the CPU, since the number of clips depends on the values."""
        side = self.clip_side
        if self.grouping == "random" or (cells := bag.cpu_cells) is None:
            return Clips.from_keys(self.shuffled(len(bag.features), torch.device("cpu"), view) // side**2)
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
        slide = evidence(self.bag_branch(tokens.mean(0)), self.task) if self.pooling == "tokens" else log_mean_exp(clip)
        affinity = evidence(clips.unpack(products) / tokens.shape[-1] ** 0.5, self.task)
        return slide, clip, clips.unpack(instance), affinity

    def losses(self, output: Output, target: Tensor) -> dict[str, Tensor]:
        internals, present = output.internals, self.task.presence(target)
        teacher = internals["affinity"].sigmoid() * (internals["clip"].sigmoid() if self.self_training else 1)
        instance = self.instance_branch.losses(internals["instance"], teacher, internals["affinity"], present)
        instance["instance"] = instance["instance"] * (self.self_training or 1)
        losses = super().losses(output, target) | {name: self.instance_weight * loss for name, loss in instance.items()}
        return losses if self.fitted is None else losses | self.fitted.losses(internals, present)
