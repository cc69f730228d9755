__include__: [_cohort.yaml, ../_methods/abmil.yaml, ../_methods/random_64.yaml]
