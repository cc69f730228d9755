__include__: _brief.yaml
model:
  class_path: mil_lightning.pretraining.Simclr
  init_args:
    view_size: 64
    views: {min_scale: 0.3, cj_strength: 0.1, random_gray_scale: 0.0, gaussian_blur: 0.0}
    temperature: 0.2
    optimizer: {init_args: {lr: 1.0e-3}}
