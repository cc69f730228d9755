# VINO's table 3, and our default form of VINO.
experiments:
  - mean
  - max
  - abmil
  - loss_attention
  - dsmil
  - transmil
  - dtfd
  - ibmil
  - chikontwe
  - vino_feature_paper
  - vino_feature
