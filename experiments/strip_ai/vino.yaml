# Spatial context, which the clot paper asks for.
__include__: [_cohort.yaml, ../_methods/vino.yaml]
model:
  init_args:
    sampling: {classes: balanced}
