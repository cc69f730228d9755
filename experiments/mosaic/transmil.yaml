__include__: [_cohort.yaml, ../_methods/transmil.yaml]
model.aggregator.landmarks: 32  # the bags have about 256 patches
