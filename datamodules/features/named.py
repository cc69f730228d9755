"""Encoders that an experiment lists by a name or a path alone."""

from pathlib import Path

from datamodules.features.encoders import TimmEncoder
from datamodules.features.exported import load_exported
from datamodules.features.function import PatchFunction

DEFAULT_ENCODER = "resnet18.tv_in1k"
WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".tar", ".ckpt")


def as_encoder(given: str | PatchFunction) -> PatchFunction:
    if not isinstance(given, str):
        return given
    if Path(given).suffix in WEIGHT_SUFFIXES:
        return load_exported(given)
    return TimmEncoder(given)
