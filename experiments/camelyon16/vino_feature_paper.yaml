__include__: [_cohort.yaml, ../_methods/vino_paper.yaml]
