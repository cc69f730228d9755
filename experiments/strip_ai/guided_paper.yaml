# As published. Run camelyon16/moco and camelyon16/dino first, or list published checkpoints as PublishedEncoder.
__include__: guided.yaml
data:
  init_args:
    encoders: [runs/camelyon16/moco/encoder.safetensors, runs/camelyon16/dino/encoder.safetensors]
    extras:
      - class_path: clot_lightning.Composition
        init_args: {stain: {method: reinhard}, closing: 3}
model:
  init_args:
    check_guidance: false
    aggregator: {init_args: {alpha: 0.8, gamma: 2.0, dropout: 0.0}}
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 1.0e-3, weight_decay: 0.0}
