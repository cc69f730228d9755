__include__: [_cohort.yaml, ../_methods/transmil.yaml]
