# VINO's table 1, and our default forms of VINO.
experiments:
  - supervised
  - abmil_e2e
  - loss_attention_e2e
  - chikontwe_e2e
  - abmil
  - loss_attention
  - dsmil
  - transmil
  - dtfd
  - ibmil
  - vino_feature_paper
  - vino_e2e_paper
  - vino_feature
  - vino_e2e
