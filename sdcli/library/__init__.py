"""Files of weights by name. Names are matched against a listing, so none can lead out of its folder."""
