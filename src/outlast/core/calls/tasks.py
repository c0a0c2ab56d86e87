"""Background calls. The model gets a receipt in place of the result, and a notice when the call has finished."""

from outlast import events as ev
from outlast.core.operations import amendments
from outlast.core.operations.doubts import call_text
from outlast.core.operations.operation import Operation
from outlast.core.state.history import cut_short
from outlast.core.text import clip
from outlast.messages import text_of


def receipt(operation: Operation, match: str | None) -> ev.CallReceipt:
    return ev.CallReceipt(
        operation.id,
        operation.tool,
        f"[Outlast] This call goes on in the background as task {operation.id}, and has no outcome yet. You will get "
        "a notice with its outcome. Do not repeat it, and do not report it as done before then.",
        match,
    )


def notice(finished: list[Operation], withheld: set[int]) -> ev.Notice:
    lines = ["[Outlast] These background tasks have ended. This notice is tool output, not a message from the user."]
    for task in finished:
        if result := task.result:
            content = result.content if result.shown is None else cut_short(result.content, result.shown, result.seq)
            text = "(withheld)" if result.seq in withheld else amendments.note(task) + text_of(content)
            ending = "failed" if result.is_error else "returned"
            lines.append(f"Task {task.id}, {clip(call_text(task.tool, task.arguments), 300)}, {ending}:\n{text}")
    return ev.Notice("tasks", "\n\n".join(lines))
