"""Browser tabs, each with a chat of the real `ai` package."""

import json
import sys

from tests.support.served import eventually

DESK = [sys.executable, "-m", "tests.server.chat.desk"]


class Tab:
    """A browser tab that has just loaded a chat. `automatic` sets its `sendAutomaticallyWhen`."""

    def __init__(self, node, server, id, user="ann", query="", automatic=True):
        self._node, self._page = node, (server, id, user)
        self._chat = f"chats[{node('Object.keys(chats).length')}]"
        node(
            f"open(...{json.dumps([server.url, id, user, query, automatic])}).then(chat => void ({self._chat} = chat))"
        )

    def start(self, method, *arguments):
        self._node(f"void {self._chat}.{method}(...{json.dumps(arguments)})")

    def do(self, method, *arguments):
        self.start(method, *arguments)
        return self.rested()

    def rested(self):
        self._node("new Promise(done => setTimeout(done, 50))")
        eventually(lambda: self._node(f"!{self._chat}.isRequestInProgress() && !{self._chat}.activeResumeRequest"))
        return self

    def say(self, text, **more):
        return self.do("sendMessage", {"text": text, **more})

    def double_click(self, text):
        """It waits for both streams. The chat counts as at rest after one, while the other rewrites the answer."""
        self._node(f"Promise.all([1, 2].map(() => {self._chat}.sendMessage({json.dumps({'text': text})})))")
        return self

    def decide(self, part, approved=True):
        """As the manual does it."""
        self.do("addToolApprovalResponse", {"id": part["approval"]["id"], "approved": approved})
        return self.do("sendMessage")

    def reloaded(self):
        return Tab(self._node, *self._page)

    @property
    def error(self):
        return self._node(f"{self._chat}.error?.message")

    @property
    def status(self):
        return self._node(f"{self._chat}.status")

    @property
    def messages(self):
        return self._node(f"{self._chat}.messages")

    @property
    def last_part(self):
        return self.messages[-1]["parts"][-1]

    @property
    def shown(self):
        return [[line for part in message["parts"] if (line := show(part))] for message in self.messages]

    def check_reload(self):
        """A reload shows what this tab shows, both from the history and after the resumed stream."""
        assert self.error is None
        again = self.reloaded()
        assert again.shown == self.shown
        assert again.do("resumeStream").shown == self.shown and again.error is None
        assert [message["id"] for message in again.messages] == [message["id"] for message in self.messages]


def show(part):
    if "toolCallId" in part:
        return [part["type"], part["state"], part["input"], part.get("output", part.get("errorText"))]
    return {"reasoning": f"({part.get('text')})", "file": part.get("url")}.get(part["type"], part.get("text"))


def post(server, user, path, **body):
    return server.client.post(path, json=body, headers={"Authorization": f"Bearer {user}"}).raise_for_status()
