model:
  class_path: mil_lightning.Mil
  init_args:
    aggregator:
      class_path: mil_lightning.baselines.Acmil
    optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 1.0e-4, weight_decay: 1.0e-5}
