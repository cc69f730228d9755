__include__: _brief.yaml
model:
  class_path: mil_lightning.pretraining.Dino
  init_args:
    view_size: 64
    views: {cj_strength: 0.1, random_gray_scale: 0.0, gaussian_blur: [0.0, 0.0, 0.0], solarization_prob: 0.0}
    local_views: 2
    local_size: 32
    prototypes: 512
    head_width: 512
    momentum: 0.95
    optimizer: {init_args: {lr: 1.0e-3}}
