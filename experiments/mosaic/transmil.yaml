__include__: [_cohort.yaml, ../_methods/transmil.yaml]
model.aggregator.landmarks: 32  # the bags have about 256 patches
# Chosen on validation slides, by benchmarks/tune.py.
model.optimizer.lr: 2.0e-4
model.feature_dropout: 0.0
