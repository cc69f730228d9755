"""DINO (Caron et al., ICCV 2021)."""

from functools import partial
from typing import Any

import torch
from lightly.loss import DINOLoss
from lightly.models.modules import DINOProjectionHead
from lightly.models.utils import get_weight_decay_parameters, update_momentum
from torch import Tensor, nn
from torch.optim import Optimizer

from datamodules import UserError
from datamodules.pixels.views import View
from datamodules.ranges import FewOrZero, NotNegative, Pixels, Share, Width
from mil_lightning.models.model import OptimizerFactory, cosine_decay
from mil_lightning.pretraining.pretrainer import Pretrainer, frozen_copy

_GRADIENT_NORM = 3.0


class Dino(Pretrainer):
    """A student sees all views, and predicts what its slow copy, the teacher, makes of the two large ones.

    The teacher is exported. A transformer needs `dynamic_img_size: true` among its `model_args`.

    Args:
        prototypes: The width of the head's output.
        head_width: The width of its hidden layers.
        local_views: The number of small views.
        local_size: Their side in pixels.
        momentum: How slowly the teacher follows at first. It rises to 1.
        final_weight_decay: The optimiser's weight decay rises to this.
    """

    def __init__(
        self,
        optimizer: OptimizerFactory = lambda parameters: torch.optim.AdamW(parameters, lr=5e-4, weight_decay=0.04),
        warmup: Share = 0.1,
        prototypes: Width = 65_536,
        head_width: Width = 2048,
        local_views: FewOrZero = 6,
        local_size: Pixels = 96,
        momentum: Share = 0.996,
        final_weight_decay: NotNegative = 0.4,
        **kwargs: Any,
    ) -> None:
        super().__init__(optimizer, warmup=warmup, **kwargs)
        self.prototypes, self.head_width, self.momentum = prototypes, head_width, momentum
        self.local_views, self.local_size, self.final_weight_decay = local_views, local_size, final_weight_decay
        self.criterion = DINOLoss(prototypes)

    def add_heads(self, width: int) -> None:
        self.student, self.backbone = self.backbone, frozen_copy(self.backbone)
        for layer in self.backbone.modules():
            if hasattr(layer, "drop_prob"):
                layer.drop_prob = 0.0  # drop path is for the student alone
        self.student_head, self.teacher_head = (
            DINOProjectionHead(width, self.head_width, 256, self.prototypes, freeze_last_layer=1) for _ in range(2)
        )
        self.teacher_head.requires_grad_(False).load_state_dict(self.student_head.state_dict())

    def make_views(
        self,
        global_crop_scale: tuple[float, float] = (0.4, 1.0),
        local_crop_scale: tuple[float, float] = (0.05, 0.4),
        gaussian_blur: tuple[float, float, float] = (1.0, 0.1, 0.5),
        solarization_prob: float = 0.2,
        **options: Any,
    ) -> list[View]:
        """`gaussian_blur` has a chance for each large view and one for the small ones. Only the second is solarised."""
        colours: Any = {"cj_strength": 0.5, "cj_sat": 0.4}
        view: Any = partial(View, **colours | options)
        if len(gaussian_blur) != 3:
            raise UserError(
                "model.views.gaussian_blur needs three chances: for each large view, and for the small ones."
            )
        first, second, small = gaussian_blur
        return [
            view(self.view_size, global_crop_scale, gaussian_blur=first),
            view(self.view_size, global_crop_scale, gaussian_blur=second, solarization_prob=solarization_prob),
            *[view(self.local_size, local_crop_scale, gaussian_blur=small)] * self.local_views,
        ]

    def loss(self, views: list[Tensor]) -> Tensor:
        large = torch.cat(views[:2])
        with torch.no_grad():
            momentum = 1 - (1 - self.momentum) * cosine_decay(self.progress)
            update_momentum(self.student, self.backbone, momentum)
            update_momentum(self.student_head, self.teacher_head, momentum)
            targets = self.teacher_head(self.backbone(large))
        batches = [large, torch.cat(views[2:])] if views[2:] else [large]
        guesses = self.student_head(torch.cat([self.student(batch) for batch in batches]))
        return self.criterion(list(targets.float().chunk(2)), list(guesses.float().chunk(len(views))))

    def parameter_groups(self) -> list[dict[str, Any]]:
        decayed, others = get_weight_decay_parameters([self.student, self.student_head])
        return [{"params": decayed}, {"params": others, "weight_decay": 0.0}]

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        self.student_head.cancel_last_layer_gradients(self.current_epoch)
        nn.utils.clip_grad_norm_(self.parameters(), _GRADIENT_NORM)
        first, last = optimizer.defaults["weight_decay"], self.final_weight_decay
        optimizer.param_groups[0]["weight_decay"] = last + (first - last) * cosine_decay(self.progress)
