"""Reads a page, with a parser or with a real browser."""

import html
import html.parser
import itertools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.report.story import report

HOSTILE = (
    "</title></script><img src=x onerror=document.title=1><b a=\"'&amp;--> {0} %s \\ \u65e5\u672c"
)


class Page(html.parser.HTMLParser):
    """What `durax report` writes for these stories or folders."""

    def __init__(self, *runs):
        super().__init__()
        self.elements, self.texts = [], []
        self.summary = report(*runs)
        self.source = Path(self.summary["report"]).read_text("utf-8")
        self.feed(self.source)

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def paths(self, kind):
        return [a["d"] for name, a in self.elements if name == "path" and a["class"] == kind]

    def plots(self, title):
        """What the pointer shows in each plot of this title: [left %, bottom %, text, ...]."""
        pairs = itertools.pairwise(attributes for _, attributes in self.elements)
        return [json.loads(a["data-notes"]) for a, b in pairs if b.get("aria-label") == title]

    def notes(self, title):
        return [text for _, _, *texts in self.plots(title)[0] for text in texts]

    def shares(self):
        """By the last step of each stretch, every source's share of it."""
        found = {}
        for note in self.notes("Share of the tokens"):
            steps, *lines = note.splitlines()
            last_step = int(re.split("[ -]", steps.replace(",", ""))[-1])
            found[last_step] = {n: float(s[:-1]) / 100 for n, s in map(str.split, lines)}
        return found


def ask_browser(folder, shown, script, width=1200):
    """What the body of a JavaScript function of `page`, the document, returns."""
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    answer = "document.body.textContent = JSON.stringify(probe(this.contentDocument))"
    (folder / "probe.html").write_text(
        f'<meta charset="utf-8"><script>function probe(page) {{{script}}}</script><body>'
        f'<iframe width="{width}" srcdoc="{html.escape(shown.source)}" onload="{answer}"></iframe>'
    )
    flags = [
        *"--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom".split(),
        *"--disable-background-networking --disable-component-update".split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={folder}/profile",
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ]
    command = [browser, *flags, (folder / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.S)[1]))
