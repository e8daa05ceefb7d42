"""The kinds of step that jobs are made of."""
