"""From graphs and a description of the card to launches over one arena. Plain Python: no GPU is needed."""
