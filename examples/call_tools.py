"""Let a model on a running `vllm serve` call a function, and answer with its result.

vllm serve openbmb/MiniCPM3-4B --enable-auto-tool-choice --tool-call-parser minicpm3
"""

import argparse
import calendar
import json

from openai import OpenAI

WEEKDAY = {
    "name": "weekday",
    "description": "The day of the week of a date.",
    "parameters": {
        "type": "object",
        "properties": {name: {"type": "integer"} for name in ("year", "month", "day")},
        "required": ["year", "month", "day"],
    },
}


def weekday(year: int, month: int, day: int) -> str:
    return calendar.day_name[calendar.weekday(year, month, day)]


def ask(client: OpenAI, question: str, most_calls: int = 4) -> str | None:
    model, messages = client.models.list().data[0].id, [{"role": "user", "content": question}]
    for _ in range(most_calls + 1):
        tools = [{"type": "function", "function": WEEKDAY}]
        answer = client.chat.completions.create(model=model, messages=messages, tools=tools)
        message = answer.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message.to_dict(exclude_none=True))
        for call in message.tool_calls:
            result = weekday(**json.loads(call.function.arguments))
            print(f"weekday({call.function.arguments}) = {result}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--question", default="On which day of the week was 20 July 1969?")
    parser.add_argument("--url", default="http://localhost:8000/v1")
    args = parser.parse_args()
    print(ask(OpenAI(base_url=args.url, api_key="none"), args.question))
