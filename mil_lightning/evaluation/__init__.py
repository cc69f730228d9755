"""From gathered predictions to metrics."""
