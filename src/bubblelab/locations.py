"""Where the package and the notebooks lie on disk. No other module counts folders upwards from its own."""

from pathlib import Path

PACKAGE = Path(__file__).parent
# A wheel carries the notebooks inside the package; a checkout has them at its top, beside src/.
MATERIALS = PACKAGE / "materials" if (PACKAGE / "materials").is_dir() else PACKAGE.parents[1]
