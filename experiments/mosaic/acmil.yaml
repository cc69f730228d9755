__include__: [_cohort.yaml, ../_methods/acmil.yaml]
