__include__: guided.yaml
model:
  init_args:
    aggregator: {init_args: {guided: false}}
