"""Measuring a card, and fitting the planner's costs to it."""
