__include__: guided_paper.yaml
model:
  init_args:
    aggregator: {init_args: {guided: false}}
