__include__: [_cohort.yaml, ../_methods/loss_attention.yaml]
