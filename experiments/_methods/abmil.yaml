model:
  class_path: mil_lightning.Mil
  init_args:
    aggregator:
      class_path: mil_lightning.baselines.Abmil
      init_args: {gated: true}
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 5.0e-4, weight_decay: 1.0e-4}
