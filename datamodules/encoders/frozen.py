"""Runs a frozen network by the fastest way that the device and the length of the job allow."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from datamodules.encoders.network import PatchNetwork
from datamodules.encoders.shortcuts import finish_only_class_token, fold_batch_norms
from datamodules.encoders.winograd import use_winograd

# Rough operations a second in half precision, of a core and of a GPU. A clock would choose anew after each restart.
_CORE_SPEED, _GPU_SPEED = 2e11, 1e14
_REPAYS_FROM_SECONDS = 200
"""Compiling takes up to half a minute, which a gain of a sixth repays from this length."""
_MOST_WINOGRAD_THREADS = 4
"""A cautious bound, since it has many small steps, and was timed on one and two threads only."""


@dataclass(frozen=True)
class Job:
    """What an encoder is loaded for."""

    patches: float = 0
    """An estimate for the whole cohort, with the slides that are done. So a resumed job decides as the first did."""
    batch_size: int = 0


class FrozenNetwork:
    """It settles on its way at the first batch, which shows the precision and the size of the pictures."""

    def __init__(self, network: PatchNetwork, job: Job) -> None:
        fold_batch_norms(network)
        finish_only_class_token(network)
        self.network, self.job = network, job
        self._is_settled = False
        self._compiled: Callable[[Tensor], Tensor] | None = None

    def __call__(self, patches: Tensor) -> Tensor:
        if not self._is_settled:
            self._settle(patches)
        # Each further size of batch would be compiled anew.
        if self._compiled is not None and len(patches) == self.job.batch_size:
            try:
                return self._compiled(patches)
            except torch._dynamo.exc.TorchDynamoException as error:
                cause = str(error).strip().splitlines()[0]
                print(f"Note: The encoder runs a little slower, since torch cannot compile it here. {cause}")
                self._compiled = None
        return self.network(patches)

    def _settle(self, patches: Tensor) -> None:
        self._is_settled = True
        if patches.is_cpu and not torch.is_autocast_enabled("cpu"):
            if torch.get_num_threads() <= _MOST_WINOGRAD_THREADS:  # in float32, compiled code is no faster
                use_winograd(self.network)
        elif (patches.is_cpu or patches.is_cuda) and self._seconds(patches[:1]) >= _REPAYS_FROM_SECONDS:
            self._compiled = compiled_with_weights(self.network.encode)

    def _seconds(self, patch: Tensor) -> float:
        from torch.utils.flop_counter import FlopCounterMode

        with FlopCounterMode(display=False) as counter:
            self.network(patch)
        speed = _CORE_SPEED * torch.get_num_threads() if patch.is_cpu else _GPU_SPEED
        return self.job.patches * counter.get_total_flops() / speed


def compiled_with_weights(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """As an option of `compile`, freezing would not reach the checks that tell one network's weights from another's."""
    from torch._inductor import config

    return config.patch(freezing=True)(torch.compile(function, dynamic=False))
