# VINO-Feature as published, with the anchor that keeps its heatmap from inverting.
__include__: [_cohort.yaml, ../_methods/vino_paper.yaml]
