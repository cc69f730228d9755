"""Guided Attention-MIL for stroke clots."""
