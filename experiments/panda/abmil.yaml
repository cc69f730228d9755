__include__: [_cohort.yaml, ../_methods/abmil.yaml]
