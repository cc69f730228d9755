__include__: [../_cohort.yaml, ../../_methods/linear_probe.yaml]
data.encoders: [runs/camelyon16/vino_e2e_paper/folds/given/encoder.safetensors]
