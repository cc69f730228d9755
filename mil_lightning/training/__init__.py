"""Training one fold, on one device or several."""
