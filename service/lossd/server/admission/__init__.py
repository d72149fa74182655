"""Who may ask, and how much a worker takes on at once."""
