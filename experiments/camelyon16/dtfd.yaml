__include__: [_cohort.yaml, ../_methods/dtfd.yaml]
