"""Rewrites the manual's listings of compiler output. `make docs` runs this before it builds.

A listing is a fenced block that follows a Python block and the line `<!-- printed -->`. It is
replaced by what that Python prints. The Python blocks of a page run as one program.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(\n<!-- printed -->\n```\w+\n)?", re.DOTALL | re.M)
LISTING = re.compile(r"^(<!-- printed -->\n```\w+\n).*?^```", re.DOTALL | re.M)


def refreshed(text):
    blocks = [code + ("print(end='\\f')\n" if mark else "") for code, mark in BLOCK.findall(text)]
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "example.py")
        script.write_text("".join(blocks), "utf-8")
        printed = subprocess.check_output([sys.executable, script], encoding="utf-8")
    parts = iter(printed.split("\f"))
    return LISTING.sub(lambda listing: f"{listing[1]}{next(parts).strip()}\n```", text)


def main():
    for page in sorted(DOCS.rglob("*.md")):
        text = page.read_text("utf-8")
        if LISTING.search(text) and (new := refreshed(text)) != text:
            page.write_text(new, "utf-8")
            print(f"The listings in {page} changed. Check the words around them, and commit it.")


if __name__ == "__main__":
    main()
