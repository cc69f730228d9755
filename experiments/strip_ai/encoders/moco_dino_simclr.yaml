__include__: ../guided_paper.yaml
data.encoders:
  - runs/camelyon16/moco/encoder.safetensors
  - runs/camelyon16/dino/encoder.safetensors
  - runs/camelyon16/simclr/encoder.safetensors
