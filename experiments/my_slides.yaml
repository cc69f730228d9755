# Your own slides. ROOT holds labels.csv, slides/ and, if you have outlines, annotations/.
seed_everything: 0
output: runs/my_slides
cohort:
  class_path: datamodules.Table
  init_args:
    root: data/my_slides
    # positive: tumor                  # the class of two that is reported as positive
    # negative: normal                 # the class whose slides hold nothing of the others; else the slides decide
    # columns: {label: diagnosis}      # your sheet's own column names
split:
  method: null                         # given | kfold | leave-one-center-out; null: given if the sheet marks test slides, else kfold
data:
  class_path: datamodules.FeatureBags
  init_args:
    tiling: {patch_size: 256, mpp: 0.5}  # mpp: null reads native pixels
    encoders: [resnet18.tv_in1k]         # any timm name
    store: store
model:
  class_path: vino_lightning.Vino
trainer: {max_epochs: 20}              # any Lightning Trainer argument
