"""The Open Inference Protocol v2 over REST, with Triton's binary tensor extension."""

from lossd.server.routes.open_inference.routes import router

__all__ = ["router"]
