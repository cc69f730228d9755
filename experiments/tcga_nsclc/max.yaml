__include__: [_cohort.yaml, ../_methods/max.yaml]
