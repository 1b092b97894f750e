import litellm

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


class _LiteLLM:
    def __init__(self, provider):
        self.model = f"{provider}/{MODEL}"

    def is_too_long(self, error):
        return isinstance(error, litellm.ContextWindowExceededError)


class Completion(_LiteLLM):
    def ask(self, question, tools=(), stream=False, think=False):
        messages, deltas = self._opening(question), []
        fields = {"model": self.model, "messages": messages}
        if tools:
            fields["tools"] = [{"type": "function", "function": described(tool)} for tool in tools]
        if think:  # it refuses to send the field for a model that is not in its price list
            fields |= {"reasoning_effort": "low", "allowed_openai_params": ["reasoning_effort"]}
        for _ in range(MAX_TURNS):
            if stream:
                chunks = list(litellm.completion(**fields, stream=True, stream_options={"include_usage": True}))
                deltas += [choice.delta.content or "" for chunk in chunks for choice in chunk.choices]
                completion = litellm.stream_chunk_builder(chunks)
            else:
                completion = litellm.completion(**fields)
            messages.append(message := completion.choices[0].message)
            messages += tool_messages(tools, message)
            if completion.choices[0].finish_reason == "stop":
                break
        thought = getattr(message, "reasoning_content", None) or ""
        return Reply(message.content, thought, completion.usage.completion_tokens, deltas)

    def extract(self, question, schema):
        completion = litellm.completion(self.model, self._opening(question), response_format=schema)
        return schema.model_validate_json(completion.choices[0].message.content)

    def _opening(self, question):
        return [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": question}]


class Responses(_LiteLLM):
    def ask(self, question, tools=(), stream=False, think=False):
        items, deltas = [{"role": "user", "content": question}], []
        fields = {"model": self.model, "instructions": INSTRUCTIONS, "input": items}
        fields["tools"] = [{"type": "function", **described(tool)} for tool in tools]
        fields["reasoning"] = {"effort": "low"} if think else None
        for _ in range(MAX_TURNS):
            if stream:
                events = list(litellm.responses(**fields, stream=True))
                deltas += [event.delta for event in events if event.type == "response.output_text.delta"]
                response = events[-1].response
            else:
                response = litellm.responses(**fields)
            if not (results := results_of_calls(tools, response.output)):
                break
            items += [*response.output, *results]
        return Reply(response.output_text, thought_in(response.output), response.usage.output_tokens, deltas)

    def extract(self, question, schema):
        response = litellm.responses(question, self.model, instructions=INSTRUCTIONS, text_format=schema)
        return schema.model_validate_json(response.output_text)
