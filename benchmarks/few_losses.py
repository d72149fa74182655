"""`lossd`, with the catalogue cut down to cross-entropy and whatever the rest of the server imports."""

import pkgutil
from unittest.mock import patch

from lossd.cli import main

if __name__ == "__main__":
    kept = [pkgutil.ModuleInfo(None, "lossd.losses.classification", False)]  # type: ignore[arg-type]
    with patch("pkgutil.walk_packages", return_value=kept):
        main()
