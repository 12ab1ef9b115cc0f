"""What the browser tests share."""

import threading
from contextlib import contextmanager

PHONE = {"width": 390, "height": 800}


def figure(page, name, within="#figures"):
    return page.locator(f"{within} div", has=page.get_by_text(name, exact=True)).locator("dd")


def clipped(page):
    """What a reader would have to scroll sideways for."""
    return page.locator("html, .scroll:visible, .across:visible, .alert:visible").evaluate_all(
        "nodes => nodes.filter(node => node.scrollWidth > node.clientWidth).map(node => node.id || node.nodeName)"
    )


@contextmanager
def repeating(action):
    """Calls it some thirty times a second, until the block ends."""
    stop = threading.Event()

    def repeat():
        while not stop.wait(0.03):
            action()

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
