"""The networks, as functions over graph operations. They use diffusers' tensor names."""
