__include__: [_cohort.yaml, ../_methods/supervised.yaml, ../_methods/end_to_end.yaml]
