model:
  class_path: mil_lightning.Mil
  init_args:
    aggregator:
      class_path: mil_lightning.baselines.PatchClassifier
