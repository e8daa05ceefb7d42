"""From a request to pictures, on one load of a model."""
