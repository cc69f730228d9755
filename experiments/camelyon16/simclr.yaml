# The published recipe, on the training slides. The batch size is per device.
__include__: _cohort.yaml
data:
  class_path: datamodules.PatchViews
  prior_init_args: keep
  init_args:
    encoders:
      - class_path: datamodules.TimmEncoder
        init_args: {name: resnet18, weights: random}
    budget: 500000
    batch_size: 512
model:
  class_path: mil_lightning.pretraining.Simclr
trainer: {max_epochs: 100}
