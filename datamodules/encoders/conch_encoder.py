"""CONCH, through its makers' package."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from datamodules.encoders.encoder import Encoder
from datamodules.encoders.network import PatchNetwork
from datamodules.errors import UserError
from datamodules.files import read_json


class ConchEncoder(Encoder):
    """CONCH's image features before the projection towards text, which its makers advise for MIL."""

    library = "conch"

    def __init__(self, name: str = "conch", **kwargs: Any) -> None:
        super().__init__(name, **kwargs)

    def build(self) -> PatchNetwork:
        from huggingface_hub import hf_hub_download

        try:
            from conch.open_clip_custom import factory
        except ImportError as error:
            install = "pip install --no-deps git+https://github.com/mahmoodlab/CONCH.git"
            raise UserError(f"CONCH needs its makers' package ({error}). Run: {install}") from error
        if (preset := self.preset) is None:
            raise UserError(f"ConchEncoder knows only the name conch, not {self.name}.")
        # The package's own loader passes over missing weights in silence.
        with self.loading():
            settings = read_json(factory.CFG_DIR / f"{preset.network}.json")
            backbone = _ImageTower(factory.CoCa(**{k: v for k, v in settings.items() if k != "custom_text"}).visual)
            file = (
                Path(hf_hub_download(preset.source, "pytorch_model.bin")) if self.weights == "pretrained" else self.file
            )
        if file:
            with self.weights_in(file) as state:
                factory.resize_pos_embed(state, backbone)
                backbone.load_state_dict({name: value for name, value in state.items() if name.startswith("visual.")})
        mean, std = self.mean or preset.mean, self.std or preset.std
        return PatchNetwork(backbone, mean, std, self.input_size or preset.input_size, interpolation="bicubic")


class _ImageTower(nn.Module):
    def __init__(self, visual: Any) -> None:
        super().__init__()
        self.visual = visual

    def forward(self, images: Tensor) -> Tensor:
        return self.visual.forward_no_head(images, normalize=False)
