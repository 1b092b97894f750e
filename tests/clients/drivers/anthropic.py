import re

import anthropic

from tests.clients.drivers import INSTRUCTIONS, MAX_TURNS, MODEL, THINKING, Reply


class Messages:
    def __init__(self):
        self.client = anthropic.Anthropic()

    def ask(self, question, tools=(), stream=False, think=False):
        fields, deltas = self._fields(question) | ({"thinking": THINKING} if think else {}), []
        if tools:
            tools = list(map(anthropic.beta_tool, tools))
            turns = self.client.beta.messages.tool_runner(
                **fields, tools=tools, stream=stream, max_iterations=MAX_TURNS
            )
            for turn in turns:
                message = self._read(turn, deltas) if stream else turn
        elif stream:
            with self.client.messages.stream(**fields) as events:
                message = self._read(events, deltas)
        else:
            message = self.client.messages.create(**fields)
        text = "".join(block.text for block in message.content if block.type == "text")
        thought = "".join(block.thinking for block in message.content if block.type == "thinking")
        return Reply(text, thought, message.usage.output_tokens, deltas)

    def extract(self, question, schema):
        return self.client.messages.parse(**self._fields(question), output_format=schema).parsed_output

    def is_too_long(self, error):
        wording = r"prompt is too long: \d+ tokens > \d+ maximum"
        return isinstance(error, anthropic.BadRequestError) and bool(re.search(wording, error.body["error"]["message"]))

    def _fields(self, question):
        messages = [{"role": "user", "content": question}]
        return {"model": MODEL, "max_tokens": 2048, "system": INSTRUCTIONS, "messages": messages}

    def _read(self, events, deltas):
        deltas += events.text_stream
        return events.get_final_message()
