__include__: vino_e2e_linear.yaml
model.classifier: svm
