"""Modules that a release had under another name. Both names give the same module, so each class exists once."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "maintd.health.agreement": "maintd.health.fts_full",
    "maintd.health.audit": "maintd.health.fts_quick",
    "maintd.health.surroundings": "maintd.health.preflight",
    "maintd.repair.archives": "maintd.backups.archives",
    "maintd.repair.counts": "maintd.restore.counts",
    "maintd.repair.evidence": "maintd.backups.raw_copies",
    "maintd.repair.fetch": "maintd.restore.origins",
    "maintd.repair.incident": "maintd.health.incident",
    "maintd.repair.origins": "maintd.restore.origins",
    "maintd.repair.restore": "maintd.restore.store",
    "maintd.repair.salvage": "maintd.salvage",
    "maintd.repair.service": "maintd.app_service",
    "maintd.repair.sessions": "maintd.restore.sessions",
    "maintd.repair.writeback": "maintd.restore.writeback",
    "maintd.search.halves": "maintd.search.parallel",
}
"""A package's row covers its submodules."""


class _Finder:
    """And loader. Python hands the importer whatever is in `sys.modules` once `exec_module` has run."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        for old, new in MOVED.items():
            if name == old or name.startswith(f"{old}."):
                return ModuleSpec(name, self, loader_state=new + name.removeprefix(old))  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


def install() -> None:
    sys.meta_path.insert(0, _Finder())
