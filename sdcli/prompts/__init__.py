"""From a typed prompt to weighted chunks of tokens, and the files that it calls for."""
