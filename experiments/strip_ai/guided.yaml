__include__: _cohort.yaml
data:
  init_args:
    extras: [{class_path: clot_lightning.Composition}]
model:
  class_path: clot_lightning.GuidedMil
