model:
  class_path: mil_lightning.Mil
  init_args:
    aggregator:
      class_path: mil_lightning.baselines.Dsmil
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 1.0e-4, weight_decay: 1.0e-3, betas: [0.5, 0.9]}
