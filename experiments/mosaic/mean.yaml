__include__: [_cohort.yaml, ../_methods/mean.yaml]
