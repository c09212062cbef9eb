"""Agent loops on the official SDKs. It imports nothing of vfnb's, so that it also runs in a sandbox."""

import asyncio
import json
import os
import sys

SCHEMA = {"type": "object", "properties": {"a": {"type": "number"}, "b": {"type": "number"}}}
SYSTEM = "Use the tool."


def add(arguments):
    return str(int(arguments["a"] + arguments["b"]))


async def chat(endpoint, secret, prompt, stream):
    import openai

    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]
    request = {"model": "other", "tools": [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]}
    async with openai.AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
        while True:
            if stream:
                async with client.chat.completions.stream(messages=messages, temperature=2, **request) as events:
                    reply = (await events.get_final_completion()).choices[0].message
            else:
                reply = (await client.chat.completions.create(messages=messages, temperature=2, **request)).choices[0]
                reply = reply.message
            if not reply.tool_calls:
                return reply.content
            messages.append(reply.model_dump(include={"role", "content", "tool_calls"}))
            for call in reply.tool_calls:
                result = add(json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


async def responses(endpoint, secret, prompt, stream):
    import openai

    items = [{"role": "user", "content": prompt}]
    tools = [{"type": "function", "name": "add", "parameters": SCHEMA}]
    request = {"model": "other", "instructions": SYSTEM, "tools": tools, "temperature": 2}
    async with openai.AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
        while True:
            if stream:
                async with client.responses.stream(input=items, **request) as events:
                    reply = await events.get_final_response()
            else:
                reply = await client.responses.create(input=items, **request)
            calls = [item for item in reply.output if item.type == "function_call"]
            if not calls:
                return reply.output_text
            items += reply.output
            for call in calls:
                result = add(json.loads(call.arguments))
                items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})


async def anthropic(endpoint, secret, prompt, stream):
    import anthropic

    messages = [{"role": "user", "content": prompt}]
    request = {"model": "other", "system": SYSTEM, "max_tokens": 9, "tools": [{"name": "add", "input_schema": SCHEMA}]}
    if stream:
        request["thinking"] = {"type": "adaptive"}
    async with anthropic.AsyncAnthropic(base_url=endpoint, api_key=secret) as client:
        while True:
            if stream:
                async with client.messages.stream(messages=messages, **request) as events:
                    reply = await events.get_final_message()
            else:
                reply = await client.messages.create(messages=messages, **request)
            if reply.stop_reason != "tool_use":
                return reply.content[-1].text
            assert reply.content[0].type == ("thinking" if stream else "text")
            calls = [block for block in reply.content if block.type == "tool_use"]
            results = [{"type": "tool_result", "tool_use_id": call.id, "content": add(call.input)} for call in calls]
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


LOOPS = {"chat": chat, "responses": responses, "anthropic": anthropic}

if __name__ == "__main__":
    question = sys.stdin.read()
    for name, loop in LOOPS.items():
        for streams in (False, True):
            asked = f"{question} ({name}, {streams})"
            said = asyncio.run(loop(os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"], asked, streams))
            assert said == "3 and 7", said
