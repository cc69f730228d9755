"""From a slide file to patches: reading, tissue, tiling and outlines."""
