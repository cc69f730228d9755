__include__: [_cohort.yaml, ../_methods/rtfm.yaml, ../_methods/end_to_end.yaml]
