"""Patch encoders from timm."""

import difflib
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from datamodules.errors import UserError, listing
from datamodules.features.function import Compute, PatchFunction
from datamodules.files import file_digest

Triple = tuple[float, float, float]


class PatchNetwork(nn.Module):
    """A backbone with its own normalisation: uint8 patches in, one feature row per patch out."""

    scale: Tensor
    shift: Tensor

    def __init__(self, backbone: nn.Module, mean: Triple, std: Triple, input_size: int | None) -> None:
        super().__init__()
        self.backbone, self.mean, self.std, self.input_size = backbone, mean, std, input_size
        self.register_buffer("scale", 1 / (255 * torch.tensor(std)).view(3, 1, 1), persistent=False)
        self.register_buffer("shift", -(torch.tensor(mean) / torch.tensor(std)).view(3, 1, 1), persistent=False)
        self.eval().to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def train(self, mode: bool = True) -> "PatchNetwork":
        """Stays in evaluation mode, so that a patch's feature depends neither on its batch nor on chance."""
        return super().train(False)

    def forward(self, patches: Tensor) -> Tensor:
        images = patches.permute(0, 3, 1, 2).to(self.scale.dtype)
        if self.input_size not in (None, images.shape[-1]):
            images = F.interpolate(images, self.input_size, mode="bilinear", antialias=True)
        return self.backbone(images.mul_(self.scale).add_(self.shift)).to(self.scale.dtype)


class Encoder(PatchFunction):
    """A patch function that is a network, and so can also be trained."""

    @property
    def seen(self) -> dict[str, list[str]]:
        """The `slides`, `fingerprints` and `patients` on which this encoder was trained here."""
        return {}

    def network(self) -> PatchNetwork:
        raise NotImplementedError

    def load(self, device: torch.device) -> Compute:
        network = self.network().to(device)
        return lambda patches, context: network(patches)


class TimmEncoder(Encoder):
    """Any timm model, without its classifier. Patches are never cropped.

    Args:
        name: The timm name, such as `resnet50.tv_in1k` or `hf-hub:owner/model`.
        weights: `pretrained` downloads timm's, `random` needs no download, and a path loads that file strictly.
        input_size: Patches are resized to this side. Left out, only models of a fixed input size resize.
        mean: Overrides the model's own normalisation.
        std: Overrides the model's own normalisation.
        model_args: Passed to `timm.create_model`.
    """

    def __init__(
        self,
        name: str,
        weights: str = "pretrained",
        input_size: int | None = None,
        mean: Triple | None = None,
        std: Triple | None = None,
        model_args: dict[str, Any] | None = None,
    ) -> None:
        self.name, self.weights, self.input_size, self.mean, self.std = name, weights, input_size, mean, std
        self.model_args = model_args or {}

    @property
    def file(self) -> Path | None:
        return None if self.weights in ("pretrained", "random") else Path(self.weights).expanduser()

    @property
    def seen(self) -> dict[str, list[str]]:
        from datamodules.features.exported import description_of

        description = description_of(self.file) if self.file else None
        return description["seen"] if description else {}

    def architecture(self) -> dict[str, Any]:
        """The arguments that rebuild this network, given its weights."""
        return {"name": self._settings["timm"], "model_args": self.model_args}

    def settings(self, center: str) -> dict[str, Any]:
        return self._settings

    @cached_property
    def _settings(self) -> dict[str, Any]:
        if self.file and not self.file.is_file():
            raise UserError(f"The weights of the encoder {self.name} are not at {self.file}.")
        return {
            "timm": self._full_name(),
            "weights": file_digest(self.file) if self.file else self.weights,
            "input_size": self.input_size,
            "mean": self.mean,
            "std": self.std,
            "model_args": self.model_args,
        }

    def _full_name(self) -> str:
        """With the tag of the weights, since timm's default for a bare name changes between releases."""
        import timm

        if ":" in self.name:
            return self.name
        known = timm.list_pretrained()
        if self.name not in known and ("." in self.name or not timm.is_model(self.name)):
            close = difflib.get_close_matches(self.name, known, 5, 0.4)
            raise UserError(f"timm has no encoder {self.name!r}. Close names: {listing(close) or 'none'}.")
        config = timm.models.get_pretrained_cfg(self.name)
        return f"{self.name.split('.')[0]}.{config.tag}" if config and config.tag else self.name

    def network(self) -> PatchNetwork:
        backbone = self._backbone()
        config = backbone.pretrained_cfg
        fixed = self.model_args.get("img_size", config["input_size"][-1]) if config.get("fixed_input_size") else None
        return PatchNetwork(backbone, self.mean or config["mean"], self.std or config["std"], self.input_size or fixed)

    def _backbone(self) -> Any:
        import timm

        name = self._settings["timm"]
        # Random weights must be the same in every process, and must not move the run's own generator.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            try:
                backbone = timm.create_model(name, self.weights == "pretrained", num_classes=0, **self.model_args)
            except Exception as error:
                raise UserError(
                    f"The encoder {name} could not be loaded: {error}\n"
                    "Without a network, download its weights elsewhere and name the file under `weights`."
                ) from error
        if self.file:
            load_weights(backbone, self.file)
        return backbone


def load_weights(backbone: Any, file: Path) -> None:
    """Strictly, but for a classifier that the file may hold."""
    import timm

    classifier = backbone.pretrained_cfg.get("classifier") or ()
    heads = tuple(f"{name}." for name in ([classifier] if isinstance(classifier, str) else classifier))
    try:
        state = timm.models.load_state_dict(str(file), weights_only=True)
        backbone.load_state_dict({key: value for key, value in state.items() if not key.startswith(heads)})
    except Exception as error:
        raise UserError(f"{file} does not hold this encoder's weights: {str(error)[:600]}") from error
