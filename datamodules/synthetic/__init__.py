"""Cohorts of tiny painted slides, for demos and tests."""
