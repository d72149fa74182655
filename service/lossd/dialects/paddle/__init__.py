"""`paddle.nn.functional`, and Paddle's `huber_loss` operator."""

from lossd.dialects.declaration import Framework

paddle = Framework("paddle", "Paddle 3.3.1")
