# Views are small crops at about the patch's own scale: they cost little, and cells keep the size that the probe sees.
__include__: _brief.yaml
data: {init_args: {budget: 32768, batch_size: 128}}
trainer: {max_epochs: 6}
model:
  class_path: mil_lightning.pretraining.Simclr
  init_args:
    view_size: 32
    views: {min_scale: 0.07, max_scale: 0.2, stain: 0.3, cj_strength: 0.4, random_gray_scale: 0.0, gaussian_blur: 0.0}
    temperature: 0.2
    warmup: 0.05
    optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 2.0e-3, weight_decay: 0.05}
