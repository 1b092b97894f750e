import openai

from tests.clients.drivers import (
    INSTRUCTIONS,
    MAX_TURNS,
    MODEL,
    Reply,
    described,
    results_of_calls,
    thought_in,
    tool_messages,
)


class _OpenAI:
    def __init__(self):
        self.client = openai.OpenAI()

    def is_too_long(self, error):
        return isinstance(error, openai.BadRequestError) and error.code == "context_length_exceeded"


class Chat(_OpenAI):
    def ask(self, question, tools=(), stream=False, think=False):
        messages, deltas = self._opening(question), []
        fields = {"model": MODEL, "messages": messages} | ({"reasoning_effort": "low"} if think else {})
        if tools:
            fields["tools"] = [{"type": "function", "function": described(tool)} for tool in tools]
        for _ in range(MAX_TURNS):
            if stream:
                with self.client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as events:
                    deltas += [event.delta for event in events if event.type == "content.delta"]
                    completion = events.get_final_completion()
            else:
                completion = self.client.chat.completions.create(**fields)
            messages.append(message := completion.choices[0].message)
            messages += tool_messages(tools, message)
            if completion.choices[0].finish_reason == "stop":
                break
        thought = getattr(message, "reasoning", None) or ""
        return Reply(message.content, thought, completion.usage.completion_tokens, deltas)

    def extract(self, question, schema):
        completion = self.client.chat.completions.parse(
            model=MODEL, messages=self._opening(question), response_format=schema
        )
        return completion.choices[0].message.parsed

    def _opening(self, question):
        return [{"role": "developer", "content": INSTRUCTIONS}, {"role": "user", "content": question}]


class Responses(_OpenAI):
    def ask(self, question, tools=(), stream=False, think=False):
        items, deltas = [{"role": "user", "content": question}], []
        fields = {"model": MODEL, "instructions": INSTRUCTIONS, "input": items}
        if tools:
            fields["tools"] = [{"type": "function", **described(tool)} for tool in tools]
        if think:
            fields["reasoning"] = {"effort": "low"}
        for _ in range(MAX_TURNS):
            if stream:
                with self.client.responses.stream(**fields) as events:
                    deltas += [event.delta for event in events if event.type == "response.output_text.delta"]
                    response = events.get_final_response()
            else:
                response = self.client.responses.create(**fields)
            if not (results := results_of_calls(tools, response.output)):
                break
            items += [*response.output, *results]
        return Reply(response.output_text, thought_in(response.output), response.usage.output_tokens, deltas)

    def extract(self, question, schema):
        return self.client.responses.parse(
            model=MODEL, instructions=INSTRUCTIONS, input=question, text_format=schema
        ).output_parsed
