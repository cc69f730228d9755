# The clot paper's seven combinations of encoders. They share one extraction of each.
experiments:
  - encoders/moco
  - encoders/simclr
  - encoders/dino
  - encoders/moco_simclr
  - encoders/dino_simclr
  - encoders/moco_dino
  - encoders/moco_dino_simclr
