data:
  class_path: datamodules.PatchClips
