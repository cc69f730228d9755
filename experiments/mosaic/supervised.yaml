__include__: [_cohort.yaml, ../_methods/supervised.yaml]
