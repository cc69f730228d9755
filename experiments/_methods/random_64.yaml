# End to end as VINO's baselines are: 64 random patches of each bag.
__include__: end_to_end.yaml
model:
  init_args:
    sampling: {max_patches: 64}
    end_to_end: {gradient: exact}
