# Every method on the same frozen features.
experiments:
  - vino_feature
  - vino_feature_paper
  - mean
  - max
  - abmil
  - loss_attention
  - chikontwe
  - dsmil
  - transmil
  - dtfd
  - ibmil
  - rtfm
  - clam_sb
  - clam_mb
  - acmil
  - supervised
