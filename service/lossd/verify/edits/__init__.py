"""Running any torch function with one step changed, and showing that change in its source."""
