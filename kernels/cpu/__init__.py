"""The NumPy back end: the unfused graph in float32, one operation at a time. It is the oracle for the planner."""
