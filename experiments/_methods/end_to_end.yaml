data:
  class_path: datamodules.PatchClips
  prior_init_args: keep
