__include__: simclr_linear.yaml
model.classifier: svm
