__include__: [_cohort.yaml, ../_methods/supervised.yaml]
# Chosen on validation slides, by benchmarks/tune.py.
model.optimizer.lr: 1.0e-3
model.feature_dropout: 0.25
