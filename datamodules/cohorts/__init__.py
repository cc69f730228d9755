"""Who is studied: slides, patients, centers, labels and outlines."""
