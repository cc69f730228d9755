# VINO on tiny painted slides. It downloads nothing, and shows that the software works, no more.
seed_everything: 0
output: runs/demo
cohort:
  class_path: datamodules.SyntheticLesions
  init_args: {root: data/demo}
split:
  method: kfold
  folds: 3
data:
  class_path: datamodules.FeatureBags
  init_args:
    tiling: {patch_size: 64, mpp: 0.5}
    encoders:
      - class_path: datamodules.TimmEncoder
        init_args: {name: resnet10t, weights: random}
model:
  class_path: vino_lightning.Vino
trainer: {max_epochs: 12}
