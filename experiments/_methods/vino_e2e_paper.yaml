# As published: the whole network from the first step, at one learning rate, with the plain gradient.
__include__: [vino_paper.yaml, end_to_end.yaml]
model:
  init_args:
    self_training: 0
    end_to_end: {frozen_epochs: 0, gradient: exact, encoder_lr: null, warmup: 0.0, center_gradient: false}
