__include__: [_cohort.yaml, ../_methods/dtfd.yaml]
# Chosen on validation slides, by benchmarks/tune.py.
model.optimizer.lr: 2.0e-4
model.feature_dropout: 0.25
