"""The explorer, in a real JupyterLab, in headless Chromium."""

import os
import re
import shutil
import subprocess
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from labutils.common.processes import free_port
from support.commands import start, wait_for

CHROMIUM = os.environ.get("LABUTILS_CHROMIUM") or shutil.which("chromium")


@contextmanager
def explorer_page(workspace):
    log = workspace / "jupyter.log"
    env = {name: str(workspace / ".jupyter") for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")}
    env["PYTHONPATH"] = ""  # with the real seaborn
    with log.open("w") as output:
        lab = start(
            "explore",
            "--no-browser",
            "--port",
            free_port(),
            cwd=workspace,
            env=env,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        address = re.compile(r"http://127\.0\.0\.1:\d+/\S*token=\w+\s")
        wait_for(lambda: address.search(log.read_text()), 60)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-background-networking"])
            page = browser.new_page(viewport={"width": 1280, "height": 720})
            page.goto(address.search(log.read_text())[0].strip())
            page.get_by_text("Choose a claim").wait_for(timeout=90_000)
            yield page
    finally:
        lab.terminate()
        lab.wait()


def open_tab(page, name):
    page.get_by_role("tab", name=name, exact=True).click()


def menu(page, name):
    return page.locator(".widget-dropdown:visible", has=page.get_by_text(name, exact=True)).locator("select")


def choices(menu):
    return [text.replace("\N{NO-BREAK SPACE}", " ") for text in menu.locator("option").all_inner_texts()]
