"""Tells installed libraries, which a fingerprint names by their files' hashes, from the user's own code."""

import hashlib
import sys
import sysconfig
from functools import cache
from pathlib import Path


@cache
def library_identity(module: str) -> str | None:
    """What stands for all the code of an installed module, or `None` if its code must be looked at."""
    package = module.partition('.')[0]
    if package == 'bucketdata':
        return package  # Descriptions carry the revision of our own code.
    imported = sys.modules.get(package)
    file = getattr(imported, '__file__', None)
    in_stdlib = file is None or file.startswith((sysconfig.get_path('stdlib'), sysconfig.get_path('platstdlib')))
    if package in sys.stdlib_module_names and in_stdlib:
        return f'python {sys.version_info.major}.{sys.version_info.minor}'
    if file is None or package == '__main__':
        return None
    site = Path(file).parents[1 if hasattr(imported, '__path__') else 0]
    return _installed_digest(site, package)


@cache
def _installed_digest(site: Path, package: str) -> str | None:
    """A version number is not enough: people reinstall their own packages without raising it."""
    records = sorted(site.glob('*.dist-info/RECORD'))
    named_alike = [path for path in records if path.parent.name.lower().startswith(f'{package.lower()}-')]
    for record in named_alike or records:
        lines = record.read_text(encoding='utf-8').splitlines()
        own = sorted(line for line in lines if line.startswith((f'{package}/', f'{package}.')) and 'sha256=' in line)
        if own:
            return hashlib.sha256('\n'.join(own).encode()).hexdigest()
    return None
