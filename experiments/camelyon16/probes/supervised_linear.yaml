__include__: [../_cohort.yaml, ../../_methods/linear_probe.yaml]
data.encoders: [runs/camelyon16/supervised/folds/given/encoder.safetensors]
