# The clot paper's comparison of methods.
experiments:
  - guided_paper
  - unguided_paper
  - winner
