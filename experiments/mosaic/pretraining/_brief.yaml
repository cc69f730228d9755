# A short run on one core, from random weights. It shows that a method learns; it makes no good encoder.
__include__: ../_cohort.yaml
data:
  class_path: datamodules.PatchViews
  prior_init_args: keep
  init_args:
    encoders:
      - class_path: datamodules.TimmEncoder
        init_args: {name: resnet10t, weights: random}
    budget: 8192
    batch_size: 64
trainer: {max_epochs: 15}
