model:
  class_path: mil_lightning.Mil
  init_args:
    aggregator:
      class_path: mil_lightning.baselines.Chikontwe
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 1.0e-4, weight_decay: 1.0e-4}
    sampling: {bags_per_step: 4}
