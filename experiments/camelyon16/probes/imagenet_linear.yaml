__include__: [../_cohort.yaml, ../../_methods/linear_probe.yaml]
