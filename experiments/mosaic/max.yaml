__include__: [_cohort.yaml, ../_methods/max.yaml]
# As for mean pooling.
model.optimizer.lr: 1.0e-3
model.feature_dropout: 0.0
