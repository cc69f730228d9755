__include__: imagenet_linear.yaml
model.classifier: svm
