"""The inputs of the frameworks' examples. None sits on a kink."""

LOGITS = [[2.0, 0.5, -1.0], [0.1, 0.2, 3.0]]
PROBABILITIES = [[0.7, 0.2, 0.1], [0.15, 0.25, 0.6]]
LOG_PROBABILITIES = [[-0.357, -1.609, -2.303], [-1.897, -1.386, -0.511]]
SOFT_TARGETS = [[0.8, 0.15, 0.05], [0.1, 0.2, 0.7]]
CLASS_IDS = [0, 2]
SIGNS = [[1, -1, -1], [-1, 1, 1]]

PREDICTIONS = [[0.5, 3.0, -1.2], [2.0, 0.25, 1.5]]
TARGETS = [[0.2, 1.0, 1.5], [2.5, 0.5, 3.0]]

TRIPLET = (PREDICTIONS, TARGETS, [[0.4, 2.0, -0.5], [1.0, -1.0, 0.5]])
LABELLED_EMBEDDINGS = ([[1.0, 0.2, -0.4], [0.3, 0.9, 0.1], [0.8, 0.5, -0.2], [-0.3, 0.6, 1.0]], [0, 0, 1, 1])

# Three frames of two sequences, with time first.
FRAMES = [LOG_PROBABILITIES, LOG_PROBABILITIES[::-1], LOG_PROBABILITIES]
CTC = (FRAMES, [[1, 2], [2, 1]], [3, 3], [2, 1])
