__include__: vino_feature_paper.yaml
data.tiling.overlap: 0.1
