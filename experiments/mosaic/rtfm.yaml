__include__: [_cohort.yaml, ../_methods/rtfm.yaml]
