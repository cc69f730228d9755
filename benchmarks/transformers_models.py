"""The cosine between our features and those of each transformers model's own processor, on a slide's patches."""

import argparse
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

from datamodules import Tiling, TransformersEncoder
from datamodules.encoders.frozen import FrozenNetwork, Job
from datamodules.encoders.precision import autocast
from datamodules.slides.formats import open_slide
from datamodules.slides.patches import read_patches

MODELS = ["facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50"]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slide", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    args, cpu = parser.parse_args(), torch.device("cpu")
    with open_slide(args.slide) as reader:
        grid = Tiling(mpp=None).lay(reader, None)[0]
        patches = next(read_patches(reader, grid.coords, 256, 256, batch_size=16))
    for name in args.models:
        inputs = AutoImageProcessor.from_pretrained(name)(list(map(Image.fromarray, patches)), return_tensors="pt")
        output = AutoModel.from_pretrained(name)(**inputs)
        tokens = output.last_hidden_state
        expected = tokens[:, 0] if tokens.ndim == 3 else output.pooler_output.flatten(1)
        for dtype in (torch.float32, torch.bfloat16):
            network = FrozenNetwork(TransformersEncoder(name).network(), Job())
            with autocast(cpu, dtype):
                found = network(torch.from_numpy(patches))
            print(f"{name}, {dtype}: lowest cosine {torch.cosine_similarity(found, expected).min():.5f}", flush=True)


if __name__ == "__main__":
    main()
