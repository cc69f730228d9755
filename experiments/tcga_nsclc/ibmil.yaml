__include__: [_cohort.yaml, ../_methods/ibmil.yaml]
