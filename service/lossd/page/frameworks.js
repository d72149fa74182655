// How each prefix is spelt for people.

const NAMES = {
  torch: "PyTorch",
  paddle: "Paddle",
  megengine: "MegEngine",
  keras: "Keras",
  optax: "Optax",
  pml: "PyTorch Metric Learning",
  singa: "SINGA",
};

export const frameworkName = (prefix) => (prefix ? (NAMES[prefix] ?? prefix) : "Plain names");
