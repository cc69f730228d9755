__include__: _brief.yaml
model:
  class_path: mil_lightning.pretraining.Moco
  init_args:
    view_size: 64
    views: {min_scale: 0.3, cj_strength: 0.2, random_gray_scale: 0.0, gaussian_blur: 0.0}
    queue: 1024
    momentum: 0.95
