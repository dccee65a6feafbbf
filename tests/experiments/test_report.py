"""A report displays any column name as text, runs no script and makes no request."""

import functools
import html
import http.server
import os
import re
import shutil
import subprocess
import threading

import pytest

import schuss

# Each marks the page if it runs, or requests a path from the test's own server.
MARKUP_NAMES = [
    "</title></th><script>document.documentElement.lang='ran'</script>",
    """"><img src=/image onerror="document.documentElement.lang='ran'">""",
    "</style><link rel=stylesheet href=/style>$x$",
]
TABLE = dict(zip(MARKUP_NAMES, ([1.0, 2.0, 4.0, 3.0], [0.5, 0.1, 0.7, 0.2], [2.0, 3.0, 7.0, 5.5]), strict=True))
OFFLINE_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture
def load_page(tmp_path):
    """``load_page(page)`` serves a page to Chromium, and returns the final document and the requested paths."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if browser is None:
        pytest.skip("Chromium is not on PATH")
    requested_paths = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requested_paths.append(self.path)

    def load_in_browser(page):
        requested_paths.clear()
        (tmp_path / "page.html").write_text(page, encoding="utf-8")
        root_flags = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
        address = f"http://127.0.0.1:{server.server_port}/page.html"
        argv = [browser, *OFFLINE_FLAGS, *root_flags, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", address]
        return subprocess.run(argv, capture_output=True, encoding="utf-8", timeout=90, check=True).stdout, list(
            requested_paths
        )

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield load_in_browser
        server.shutdown()


def test_browser_runs_no_script_and_makes_no_request(load_page, tmp_path):
    schuss.compare(TABLE, MARKUP_NAMES[0], features=MARKUP_NAMES[1:2], epochs=3).save(tmp_path / "a.html", y="path")
    schuss.trace(TABLE, MARKUP_NAMES[1]).save(tmp_path / "b.html")
    pages = "".join((tmp_path / name).read_text(encoding="utf-8") for name in ("a.html", "b.html"))
    # The policy is a second defense. Removing it isolates the escaping.
    without_policy, policy_count = re.subn(r'<meta http-equiv="Content-Security-Policy".*>', "", pages)
    assert policy_count == 2

    document, requested_paths = load_page(without_policy)
    assert '<html lang="en">' in document
    assert requested_paths == ["/page.html"]
    assert all(html.escape(name, quote=False) in document for name in MARKUP_NAMES)

    document, requested_paths = load_page(html.unescape(without_policy))  # control: unescaped names are detected
    assert '<html lang="ran">' in document
    assert {"/image", "/style"} <= set(requested_paths)


def test_notebook_html_escapes_names():
    fragment = schuss.trace(TABLE, MARKUP_NAMES[0])._repr_html_()
    assert set(re.findall(r"<(\w+)", fragment)) == {"div", "p", "b", "table", "thead", "tbody", "tr", "th", "td"}
    assert all(html.escape(name) in fragment for name in MARKUP_NAMES)


def test_repr_escapes_control_characters():
    assert "\x1b" not in repr(schuss.trace({"\x1b[2Ja": [1, 2], "b": [3, 1], "\x1b[2Jy": [2, 3]}, "\x1b[2Jy"))


def test_report_embeds_figures(command, houses, tmp_path):
    command("compare", houses, "--target", "price", "--features", "area", "--epochs", "3", "-o", "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert [address[:18] for address in re.findall(r' src="(.*?)"', page)] == ["data:image/svg+xml"] * 8
