model:
  class_path: mil_lightning.Probe
  init_args: {classifier: svm}
