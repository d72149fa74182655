"""A stock Firefox, driven over WebDriver BiDi. Playwright needs a build of its own."""

import json
from contextlib import contextmanager
from itertools import count

from websockets.sync.client import connect

from tests.programs import free_ports, program, running

# With no names resolved, it reaches only the addresses that a test gives it.
PREFERENCES = {"network.dns.disabled": True, "toolkit.telemetry.enabled": False, "network.proxy.type": 0}
KEYS = {
    "Tab": "\ue004",
    "Enter": "\ue007",
    "Shift": "\ue008",
    "Control": "\ue009",
    "End": "\ue010",
    "ArrowDown": "\ue015",
}


class Firefox:
    """One tab, with those methods of Playwright's page and keyboard that the tests use."""

    def __init__(self, socket):
        self.keyboard, self.errors = self, []
        self._socket, self._ids = socket, count()
        self.send("session.new", capabilities={})
        self.send("session.subscribe", events=["log.entryAdded"])
        self.context = self.send("browsingContext.create", type="tab")["context"]
        self.send("browsingContext.setViewport", context=self.context, viewport={"width": 1280, "height": 720})

    def send(self, method, **params):
        self._socket.send(json.dumps({"id": next(self._ids), "method": method, "params": params}))
        while (message := json.loads(self._socket.recv(120)))["type"] == "event":
            self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def goto(self, url):
        self.send("browsingContext.navigate", context=self.context, url=url, wait="complete")

    def reload(self):
        self.send("browsingContext.reload", context=self.context, wait="complete")

    def evaluate(self, expression):
        target, as_text = {"context": self.context}, f"JSON.stringify(({expression}) ?? null)"
        reply = self.send("script.evaluate", expression=as_text, target=target, awaitPromise=False)
        assert reply["type"] == "success", reply
        return json.loads(reply["result"]["value"])

    def press(self, chord):
        keys = [KEYS.get(key, key) for key in chord.split("+")]
        self._act([("keyDown", key) for key in keys] + [("keyUp", key) for key in reversed(keys)])

    def type(self, text):
        self._act([(kind, letter) for letter in text for kind in ("keyDown", "keyUp")])

    def _act(self, steps):
        source = {"type": "key", "id": "keyboard", "actions": [{"type": kind, "value": key} for kind, key in steps]}
        self.send("input.performActions", context=self.context, actions=[source])


@contextmanager
def firefox(folder):
    (port,), profile = free_ports(1), folder / "profile"
    profile.mkdir()
    (profile / "user.js").write_text("".join(f'user_pref("{k}", {json.dumps(v)});\n' for k, v in PREFERENCES.items()))
    command = [program("firefox-esr"), "--headless", "--profile", profile, "--remote-debugging-port", str(port)]
    with (
        running(command, folder / "firefox.log", f"http://127.0.0.1:{port}/"),
        connect(f"ws://127.0.0.1:{port}/session", proxy=None, open_timeout=120, max_size=None) as socket,
    ):
        tab = Firefox(socket)
        yield tab
        assert not tab.errors
