"""Fields that the rules of `shrinking` get wrong, by the config's class without its `Config`."""

from typing import Any

OVERRIDES: dict[str, dict[str, Any]] = {}
