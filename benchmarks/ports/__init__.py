"""Verifying ports of ResNet-50 and MiniLM."""
