cohort:
  class_path: datamodules.TcgaNsclc
  init_args: {root: data/tcga_nsclc, group_by_site: false}
split:
  method: kfold
data:
  class_path: datamodules.FeatureBags
  init_args:
    tiling: {patch_size: 256, mpp: 0.5}
    # SimCLR features: run camelyon16/simclr first, or list DSMIL's checkpoint as a PublishedEncoder.
    encoders: [runs/camelyon16/simclr/encoder.safetensors]
trainer: {max_epochs: 30}
