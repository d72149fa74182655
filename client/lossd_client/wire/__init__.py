"""Tensors to and from JSON and safetensors, on numpy alone. Shared by client and server; not a public interface."""
