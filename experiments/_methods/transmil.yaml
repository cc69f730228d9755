model:
  class_path: mil_lightning.Mil
  init_args:
    aggregator:
      class_path: mil_lightning.baselines.TransMil
    optimizer:
      class_path: torch.optim.RAdam
      init_args: {lr: 2.0e-4, weight_decay: 1.0e-5}
trainer: {accumulate_grad_batches: 2}
