"""Many jobs on one load of a model: job files, the manifest that lets a run resume, and workers on Ray."""
