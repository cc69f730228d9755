__include__: [_cohort.yaml, ../_methods/svm_probe.yaml]
