cohort:
  class_path: datamodules.Panda
  init_args: {root: data/panda, target: gleason}
split:
  method: kfold
data:
  class_path: datamodules.FeatureBags
  init_args:
    tiling: {patch_size: 256, mpp: 0.5}
    encoders: [resnet18.tv_in1k]
trainer: {max_epochs: 15}
