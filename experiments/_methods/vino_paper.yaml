model:
  class_path: vino_lightning.Vino
  init_args:
    aggregator:
      class_path: vino_lightning.VinoNetwork
      init_args: {pooling: tokens, width: 256, views: 1, blend: 0.0, dropout: 0.0}
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 1.0e-4, weight_decay: 1.0e-4}
    schedule: constant
