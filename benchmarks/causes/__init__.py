"""How often the search names the true cause, how often it invents one, and how long it takes."""
