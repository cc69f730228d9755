# The mosaic cohort, as benchmarks/make_mosaics.py writes it.
cohort:
  class_path: datamodules.Table
  init_args: {root: data/mosaic, positive: tumor}
split:
  method: given
data:
  class_path: datamodules.FeatureBags
  init_args:
    tiling: {patch_size: 96, mpp: 0.972}
    encoders: [resnet18.tv_in1k]
trainer: {max_epochs: 10}
