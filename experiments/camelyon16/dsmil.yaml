__include__: [_cohort.yaml, ../_methods/dsmil.yaml]
