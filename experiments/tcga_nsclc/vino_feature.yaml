__include__: [_cohort.yaml, ../_methods/vino.yaml]
