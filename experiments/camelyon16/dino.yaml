# The published recipe, on the training slides. The batch size is per device.
__include__: _cohort.yaml
data:
  class_path: datamodules.PatchViews
  prior_init_args: keep
  init_args:
    encoders:
      - class_path: datamodules.TimmEncoder
        init_args: {name: vit_small_patch16_224.dino, weights: random, model_args: {dynamic_img_size: true, drop_path_rate: 0.1}}
    budget: 500000
    batch_size: 256
model:
  class_path: mil_lightning.pretraining.Dino
trainer: {max_epochs: 100}
