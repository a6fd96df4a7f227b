"""Drive headless Chromium over its DevTools pipe. It opens local files and no socket."""

import base64
import fcntl
import json
import os
import select
import shutil
import subprocess
import sys

FLAGS = [
    *("--headless", "--disable-gpu", "--no-first-run", "--hide-scrollbars", "--disable-quic"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND", "--remote-debugging-pipe"),
]
#: Chromium reads commands from descriptor 3 and answers on 4.
LAUNCH = "import os, sys as s; [os.dup2(int(s.argv[n]), n + 2) for n in (1, 2)]; "
LAUNCH += "os.execv(s.argv[3], s.argv[3:])"
KEY_CODES = {
    "Tab": {"windowsVirtualKeyCode": 9},
    "Enter": {"windowsVirtualKeyCode": 13, "text": "\r"},
}
SHOWN = """new Promise(function wait(done) {
  requestAnimationFrame(() => document.readyState === "complete" ? setTimeout(done) : wait(done));
})"""


class Browser:
    def __init__(self, profile):
        program = os.environ.get("TENSORKEEP_CHROMIUM") or shutil.which("chromium")
        assert program, "install Chromium, or set TENSORKEEP_CHROMIUM to its path"
        (commands, self._commands), (self._answers, answers) = os.pipe(), os.pipe()
        theirs = [fcntl.fcntl(each, fcntl.F_DUPFD, 10) for each in (commands, answers)]
        flags = [*FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        self._process = subprocess.Popen(
            [sys.executable, "-c", LAUNCH, *map(str, theirs), program, *flags, "about:blank"],
            pass_fds=theirs,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        for each in (commands, answers, *theirs):
            os.close(each)
        self.events, self._buffer, self._count, self._session = [], b"", 0, {}
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.send(f"{domain}.enable")

    def _receive(self):
        while b"\0" not in self._buffer:
            assert select.select([self._answers], [], [], 90)[0], "Chromium does not answer"
            data = os.read(self._answers, 1 << 20)
            assert data, "Chromium has stopped"
            self._buffer += data
        message, _, self._buffer = self._buffer.partition(b"\0")
        self.events.append(json.loads(message))
        return self.events[-1]

    def send(self, method, **params):
        self._count += 1
        message = {"id": self._count, "method": method, "params": params, **self._session}
        os.write(self._commands, json.dumps(message).encode() + b"\0")
        while (answer := self._receive()).get("id") != self._count:
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def open(self, file, width=1280, height=760):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.send("Emulation.setDeviceMetricsOverride", **size)
        self.events.clear()
        self.go("Page.navigate", url=file.as_uri())

    def go(self, method, **params):
        """Navigate, and wait until the page has been shown and drawn."""
        count = len(self.seen("Page.frameNavigated"))
        self.send(method, **params)
        while len(self.seen("Page.frameNavigated")) == count:
            self._receive()
        self.value(SHOWN)

    def value(self, expression):
        options = {"returnByValue": True, "awaitPromise": True}
        answer = self.send("Runtime.evaluate", expression=expression, **options)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        return self.value(f"[...document.querySelectorAll({selector!r})].map(e => e.textContent)")

    def boxes(self, selector):
        found = f"[...document.querySelectorAll({selector!r})]"
        return self.value(f"{found}.map(e => e.getBoundingClientRect().toJSON())")

    def click(self, selector, count=1, nth=0):
        box = self.boxes(selector)[nth]
        at = {"x": box["x"] + box["width"] / 3, "y": box["y"] + box["height"] / 3}
        for kind in ("mousePressed", "mouseReleased"):
            self.send("Input.dispatchMouseEvent", type=kind, button="left", clickCount=count, **at)

    def type(self, selector, text):
        self.click(selector, 3)
        self.send("Input.insertText", text=text)

    def press(self, *keys):
        for key in keys:
            for kind in ("keyDown", "keyUp"):
                self.send("Input.dispatchKeyEvent", type=kind, key=key, **KEY_CODES.get(key, {}))

    def screenshot(self):
        return base64.b64decode(self.send("Page.captureScreenshot")["data"])

    def close(self):
        os.close(self._commands)  # Chromium quits when its pipe closes.
        try:
            self._process.wait(20)
        finally:
            self._process.kill()
            self._process.wait()
            os.close(self._answers)
