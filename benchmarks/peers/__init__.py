"""What a user would run instead of lossd. Each server imports only torch and its own framework."""
