cohort:
  class_path: datamodules.Camelyon16
  init_args: {root: data/camelyon16}
split:
  method: given
data:
  class_path: datamodules.FeatureBags
  init_args:
    tiling: {patch_size: 256, mpp: 0.5}
    encoders: [resnet18.tv_in1k]
evaluation: {froc_mpp: 0.243}
trainer: {max_epochs: 30}
