"""An MkDocs hook. The site holds only the manual, so a link to the source becomes its label."""

import logging
import re
from pathlib import Path

LINK = re.compile(r"\[([^\]]+)\]\((\.\./[^)#]*)[^)]*\)")


def on_page_markdown(markdown, page, config, files):
    def label_if_outside(link):
        target = (Path(page.file.abs_src_path).parent / link[2]).resolve()
        if target.is_relative_to(Path(config.docs_dir).resolve()):
            return link[0]
        if not target.exists():
            logging.getLogger("mkdocs").warning("%s: no %s", page.file.src_uri, link[2])
        return link[1]

    return LINK.sub(label_if_outside, markdown)
