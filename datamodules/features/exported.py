"""Encoders as single files, which say what they are and what they have seen."""

import json
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError, safe_open

from datamodules.cohorts.cohort import Slide
from datamodules.errors import UserError
from datamodules.features.encoders import PatchNetwork, TimmEncoder
from datamodules.files import require_format, write_bytes

FORMAT = 1
_KEY = "mil_lightning_encoder"


def export_encoder(path: Path, origin: TimmEncoder, network: PatchNetwork, seen: Sequence[Slide]) -> None:
    """`seen` are the slides that shaped these weights, beside those that `origin` had seen."""
    before = origin.seen
    description = {
        "format": FORMAT,
        "encoder": origin.architecture() | {"mean": network.mean, "std": network.std, "input_size": network.input_size},
        "seen": {
            kind: sorted({*before.get(kind, ()), *(getattr(slide, field) for slide in seen)})
            for kind, field in (("slides", "slide_id"), ("fingerprints", "fingerprint"), ("patients", "patient_id"))
        },
    }
    weights = {name: value.detach().cpu().contiguous() for name, value in network.backbone.state_dict().items()}
    write_bytes(path, safetensors.torch.save(weights, {_KEY: json.dumps(description)}))


def description_of(path: Path) -> dict | None:
    """None for weights that were not exported here."""
    if path.suffix != ".safetensors":
        return None
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(_KEY)
    except (SafetensorError, FileNotFoundError) as error:
        raise UserError(f"The encoder {path} cannot be read: {error}") from error
    if text is None:
        return None
    description = json.loads(text)
    require_format(path, description["format"], FORMAT)
    return description


def load_exported(path: str | Path) -> TimmEncoder:
    if (description := description_of(Path(path).expanduser())) is None:
        raise UserError(
            f"{path} does not say which network it is for. List it as "
            f"{{class_path: datamodules.TimmEncoder, init_args: {{name: TIMM_NAME, weights: {path}}}}}."
        )
    return TimmEncoder(weights=str(path), **description["encoder"])
