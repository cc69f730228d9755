"""What all neural patch encoders share, whichever library builds their network."""

import argparse
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import safetensors.torch
import torch
from torch import Tensor

from datamodules.encoders.frozen import FrozenNetwork, Job
from datamodules.encoders.function import Compute, Context, PatchFunction
from datamodules.encoders.network import PatchNetwork, Triple
from datamodules.encoders.presets import PRESETS, preset_name
from datamodules.errors import UserError
from datamodules.files import digest, file_digest
from datamodules.ranges import Pixels, Range
from datamodules.slides.fields import Field
from datamodules.slides.reader import MPP_RANGE
from datamodules.slides.stain import Stain
from datamodules.slides.tiling import Tiling

Pooling = Literal["model", "token_and_mean"]
_WIDEST_FIELD = 32
"""In sides of a patch."""


class Encoder(PatchFunction):
    """A network that turns a patch into features. It can be stored in a run, and trained.

    Args:
        name: The model's name in its library, or a preset's.
        weights: `pretrained` downloads the published ones, `random` needs no download, and a path loads those strictly.
        input_size: Pictures are resized to this side. Left out, the model's own rule applies.
        mean: Overrides the model's own normalisation.
        std: Overrides the model's own normalisation.
        pooling: `token_and_mean` joins a transformer's class token to the mean of its patch tokens.
        stain: A correction of colour before encoding.
        mpp: The microns per pixel at which it sees the slide. Left out, it is a preset's own, or else the tiling's.
        field_size: The side in pixels of the square that it sees around each patch's centre. Left out, it is a preset's
            own, or else the patch's. `patch` gives a preset the patch as the tiling cuts it.
        config: What builds the network without a download. Stored encoders have it.
    """

    library: ClassVar[str]

    def __init__(
        self,
        name: str,
        weights: str = "pretrained",
        input_size: Pixels | None = None,
        mean: Triple | None = None,
        std: Triple | None = None,
        pooling: Pooling = "model",
        stain: Stain | None = None,
        mpp: Annotated[float, Range(*MPP_RANGE)] | None = None,
        field_size: Pixels | Literal["patch"] | None = None,
        config: dict[str, Any] | None = None,
    ) -> None:
        self.name = preset_name(name) or name
        self.preset = preset = PRESETS.get(self.name)
        if preset and preset.library != self.library:
            raise UserError(f"{name} is no {self.library} model. Its class is {preset.library.capitalize()}Encoder.")
        self.weights, self.input_size, self.stain, self.config = weights, input_size, stain, config
        self.mean, self.std, self.pooling, self.mpp, self.field_size = mean, std, pooling, mpp, field_size
        if preset:
            self.mean, self.std, self.citation = mean or preset.mean, std or preset.std, preset.citation
            self.pooling = preset.pooling if pooling == "model" else pooling
            if field_size != "patch":
                self.mpp, self.field_size = mpp or preset.mpp, field_size or preset.field_size
        self.copy_of: dict[str, Any] | None = None
        """The settings of the encoder whose weights these are, unchanged."""

    @property
    def file(self) -> Path | None:
        return None if self.weights in ("pretrained", "random") else Path(self.weights).expanduser()

    @property
    def title(self) -> str:
        weights = self.copy_of["weights"] if self.copy_of else self.weights
        return self.name if weights == "pretrained" else f"{self.name.split('.')[0]} (weights: {weights})"

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """What decides the features of a picture, beside the weights."""
        return {
            "name": self.name,
            "input_size": self.input_size,
            "mean": self.mean and list(map(float, self.mean)),
            "std": self.std and list(map(float, self.std)),
            "pooling": self.pooling,
            "stain": self.stain and self.stain.settings(),
        }

    @property
    def view(self) -> dict[str, Any]:
        """The arguments that decide its field."""
        return {"mpp": self.mpp, "field_size": self.field_size or "patch"}

    def settings(self, center: str) -> dict[str, Any]:
        return self.copy_of or self.arguments | {"weights": self._weights_digest}

    def field(self, tiling: Tiling) -> Field:
        size = self.field_size if isinstance(self.field_size, int) else tiling.patch_size
        if tiling.mpp is None and self.mpp not in (None, self.preset and self.preset.mpp):
            raise UserError(f"The encoder {self.name} asks for {self.mpp} mpp, which needs data.tiling.mpp.")
        scale = round(self.mpp / tiling.mpp, 6) if self.mpp and tiling.mpp else 1.0
        if size * scale > _WIDEST_FIELD * tiling.patch_size:
            raise UserError(f"The encoder {self.name} would see over {_WIDEST_FIELD} patches across. Lower its mpp.")
        return Field(size, scale)

    @cached_property
    def _weights_digest(self) -> str:
        if self.file is None:
            return self.weights
        if not self.file.exists():
            raise UserError(f"The weights of the encoder {self.name} are not at {self.file}.")
        if self.file.is_dir():
            return digest([file_digest(file) for file in sorted(self.file.glob("[!.]*")) if file.is_file()])
        return file_digest(self.file)

    def load(self, device: torch.device, job: Job | None = None) -> Compute:
        network = FrozenNetwork(self.network().to(device), job or Job())

        def compute(patches: Tensor, context: Context) -> Tensor:
            if self.stain:
                patches = torch.from_numpy(self.stain(patches.cpu().numpy(), context.glass)).to(device)
            return network(patches)

        return compute

    def network(self) -> PatchNetwork:
        # Random weights must be the same in every process, and must not move the run's own generator.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return self.build()

    @abstractmethod
    def build(self) -> PatchNetwork:
        """Makes the network, with its weights."""

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Words whatever a library raises while it fetches or builds the model."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            preset, cause = self.preset, (str(error).strip() or repr(error)).splitlines()[0]
            page = preset and preset.gated and f"https://huggingface.co/{preset.source}"
            access = f"Its weights are gated: ask for access at {page}, then log in with `hf auth login`. "
            raise UserError(
                f"The encoder {self.name} could not be loaded: {cause}\n{access if page else ''}"
                "Without a network, download its weights elsewhere and name them under `weights`."
            ) from error

    @contextmanager
    def weights_in(self, file: Path) -> Iterator[dict[str, Tensor]]:
        """Yields a file's tensors, and words a failure to load them. No code in the file is run."""
        try:
            with torch.serialization.safe_globals([argparse.Namespace]):
                is_safetensors = file.suffix == ".safetensors"
                saved = (
                    safetensors.torch.load_file(file) if is_safetensors else torch.load(file, "cpu", weights_only=True)
                )
            yield self.backbone_weights(saved)
        except Exception as error:
            raise UserError(f"{file} does not hold this encoder's weights: {str(error)[:600]}") from error

    def backbone_weights(self, saved: dict[str, Any]) -> dict[str, Tensor]:
        """A file's content under the library's names."""
        state = saved.get("state_dict") or saved.get("model") or saved
        return {key.removeprefix("module."): value for key, value in state.items()}
