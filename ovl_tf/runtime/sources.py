"""The hand-written C++ in cc/."""

import functools
import os
import re
from pathlib import Path

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)


@functools.cache
def cc_directory() -> Path:
    """Inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "cc" if (package / "cc").is_dir() else package.parent / "cc"


def included_files(source: str) -> dict[str, str]:
    """The text, by relative path, of each file in cc/ that `source` can reach by #include."""
    root = cc_directory()
    found: dict[str, str] = {}
    pending = [("", source)]
    while pending:
        folder, text = pending.pop()
        for included in _INCLUDE.findall(text):
            for name in {included, os.path.normpath(os.path.join(folder, included))}:
                if name not in found and (root / name).is_file():
                    found[name] = (root / name).read_text(encoding="utf-8")
                    pending.append((os.path.dirname(name), found[name]))
    return dict(sorted(found.items()))
