__include__: [_cohort.yaml, ../_methods/loss_attention.yaml, ../_methods/random_64.yaml]
