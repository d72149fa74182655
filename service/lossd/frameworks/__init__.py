"""Each framework's own losses, with its names, defaults, arithmetic and quirks."""
