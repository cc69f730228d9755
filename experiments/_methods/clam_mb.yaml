model:
  class_path: mil_lightning.Mil
  init_args:
    aggregator:
      class_path: mil_lightning.baselines.Clam
      init_args: {multi_branch: true}
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 2.0e-4, weight_decay: 1.0e-5}
    sampling: {classes: balanced}
