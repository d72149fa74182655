"""`paddle.nn.functional`, and Paddle's `huber_loss` operator."""

from lossd.frameworks.declaration import Framework

paddle = Framework("paddle", "Paddle", "Paddle 3.3.1", ["PaddlePaddle"])

NO_LABEL_GRADIENT = "Paddle's kernel has no gradient by label; the one given here is the derivative."
