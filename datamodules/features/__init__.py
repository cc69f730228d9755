"""From patches to stored rows: patch functions, extraction and the store."""
