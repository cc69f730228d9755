model:
  class_path: mil_lightning.baselines.Ibmil
  init_args:
    aggregator:
      class_path: mil_lightning.baselines.Abmil
      init_args: {gated: false, widths: [], attention_width: 512}
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 1.0e-4, weight_decay: 1.0e-4, betas: [0.5, 0.9]}
