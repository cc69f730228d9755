__include__: [_cohort.yaml, ../_methods/chikontwe.yaml]
