"""Each framework's own losses: its names, defaults and quirks over the plain building blocks."""
