__include__: [_cohort.yaml, ../_methods/vino_e2e_paper.yaml]
trainer: {max_epochs: 2}
