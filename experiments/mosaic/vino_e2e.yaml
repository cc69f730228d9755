__include__: [_cohort.yaml, ../_methods/vino.yaml, ../_methods/end_to_end.yaml]
trainer: {max_epochs: 4}
