"""How the taps that a product reads follow from a stored 3x3 window."""

import numpy as np

# Along one axis, a packed tap's share of the three stored ones.
_DOUBLED = [[(1, 0, 0), (0, 1, 1)], [(1, 1, 0), (0, 0, 1)]]  # in each phase, taps on the same small pixel add up
_WINOGRAD = [  # the rows of G in Winograd's F(2, 3)
    [(1.0, 0.0, 0.0), (0.0, 0.0, 1.0)],  # the first and the last
    [(0.5, 0.5, 0.5), (0.5, -0.5, 0.5)],  # the middle two
]

# [phase, packed tap, stored tap]
UPSAMPLING = np.array([np.kron(rows, columns) for rows in _DOUBLED for columns in _DOUBLED], float)
WINOGRAD = np.array([[np.kron(row, column) for pair in _WINOGRAD for column in np.eye(3) for row in pair]])
