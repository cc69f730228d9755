# VINO's table 5: three encoders are trained, then four are probed. It needs the default outputs and one seed.
experiments:
  - supervised
  - simclr
  - vino_e2e_paper
  - probes/supervised_svm
  - probes/supervised_linear
  - probes/imagenet_svm
  - probes/imagenet_linear
  - probes/simclr_svm
  - probes/simclr_linear
  - probes/vino_e2e_svm
  - probes/vino_e2e_linear
