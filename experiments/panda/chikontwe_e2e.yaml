__include__: [_cohort.yaml, ../_methods/chikontwe.yaml, ../_methods/end_to_end.yaml]
