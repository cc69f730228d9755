# VINO's table 4 (random clips, a frozen encoder, RTFM), and the overlap that its text reports.
experiments:
  - vino_e2e_paper
  - random_clips
  - vino_feature_paper
  - rtfm
  - overlap
