# The challenge's winner: the 16 darkest patches, each with its slide's label, through CoaT and Swin.
__include__: [_cohort.yaml, ../_methods/end_to_end.yaml]
data:
  init_args:
    tiling: {patch_size: 384, darkest: 16}
    encoders: [coat_lite_medium_384.in1k, swin_large_patch4_window12_384.ms_in22k_ft_in1k]
    batch_size: 16
model:
  class_path: mil_lightning.Mil
  init_args:
    aggregator:
      class_path: clot_lightning.PatchEnsemble
      init_args: {widths: [512, 1536]}
    sampling: {classes: balanced, bags_per_step: 4}
    end_to_end: {frozen_epochs: 3, gradient: exact, center_gradient: false}
trainer: {max_epochs: 10}
