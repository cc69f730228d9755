__include__: vino_e2e_paper.yaml
model.aggregator.clips: random
