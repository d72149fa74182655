"""The primitives that losses are written in. Each has a textbook form, and a stable one with its derivatives."""
