model:
  class_path: mil_lightning.Mil
  init_args:
    aggregator:
      class_path: mil_lightning.baselines.LossAttention
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 1.0e-4, weight_decay: 5.0e-4}
