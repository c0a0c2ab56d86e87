"""Time `check` and `repair` on long histories: python benchmarks/history.py [MESSAGES ...]

A history repeats one round of four messages: a question, a tool call, its result and an answer. In a damaged one,
every tenth round has lost its result, and every tenth has its result after the answer. Times are the best of three.
"""

import sys
import time

from outlast.history import check, repair

WORDS = "Order 7 left the warehouse on Monday and should arrive by Friday. " * 3


def round_of(format, number):
    id, arguments = f"call_{number}", {"order": number}
    question, answer = {"role": "user", "content": "Where is my order?"}, {"role": "assistant", "content": WORDS}
    function = {"name": "track", "arguments": f'{{"order": {number}}}'}
    if format == "anthropic":
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": id, "name": "track", "input": arguments}]}
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": WORDS}]}
    elif format == "openai-chat":
        call = {"role": "assistant", "tool_calls": [{"id": id, "type": "function", "function": function}]}
        result = {"role": "tool", "tool_call_id": id, "content": WORDS}
    elif format == "openai-responses":
        call = {"type": "function_call", "call_id": id, **function}
        result = {"type": "function_call_output", "call_id": id, "output": WORDS}
    else:
        question = {"role": "user", "parts": [{"text": question["content"]}]}
        call = {"role": "model", "parts": [{"functionCall": {"id": id, "name": "track", "args": arguments}}]}
        response = {"id": id, "name": "track", "response": {"output": WORDS}}
        result = {"role": "user", "parts": [{"functionResponse": response}]}
        answer = {"role": "model", "parts": [{"text": WORDS}]}
    return [question, call, result, answer]


def history(format, length, damaged):
    messages, number = [], 0
    while len(messages) < length:
        question, call, result, answer = whole = round_of(format, number)
        broken = {3: [question, call, answer], 7: [question, call, answer, result]}
        messages += broken.get(number % 10, whole) if damaged else whole
        number += 1
    return messages[:length]


def seconds(function, messages, format):
    times = []
    for _ in range(3):
        start = time.process_time()
        function(messages, format=format)
        times.append(time.process_time() - start)
    return min(times)


if __name__ == "__main__":
    print("CPU seconds        messages   check   repair   check, damaged   repair, damaged")
    for format in ("anthropic", "openai-chat", "openai-responses", "gemini"):
        for length in map(int, sys.argv[1:] or (10_000, 100_000)):
            row = []
            for damaged in (False, True):
                messages = history(format, length, damaged)
                row += [seconds(check, messages, format), seconds(repair, messages, format)]
            print("{:17} {:9,} {:7.2f} {:8.2f} {:16.2f} {:17.2f}".format(format, length, *row))
