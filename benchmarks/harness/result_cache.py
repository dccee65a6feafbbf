"""Results that persist between runs."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any


class ResultCache(dict[str, Any]):
    """A dictionary backed by the JSON file at ``path``. Each assignment rewrites the file atomically."""

    def __init__(self, path: Path) -> None:
        super().__init__(json.loads(path.read_text()) if path.exists() else {})
        self.path = path

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = self.path.with_suffix(f".{os.getpid()}")
        temporary_path.write_text(json.dumps(self))
        temporary_path.replace(self.path)

    def get_or_compute(self, key: str, compute: Callable[[], Any]) -> Any:
        """Return the value of ``key``. On a cache miss, call ``compute`` and store its result."""
        if key not in self:
            self[key] = compute()
        return self[key]
