model:
  class_path: vino_lightning.Vino
