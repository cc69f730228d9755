__include__: supervised_linear.yaml
model.classifier: svm
