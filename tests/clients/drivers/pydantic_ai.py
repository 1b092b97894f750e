from pydantic_ai import Agent, ModelContextWindowExceededError, TextPart, TextPartDelta, UsageLimits

from tests.clients.drivers import INSTRUCTIONS, MAX_TURNS, MODEL, Reply


class PydanticAI:
    def __init__(self, provider):
        self.model = f"{provider}:{MODEL}"

    def ask(self, question, tools=(), stream=False, think=False):
        deltas = []

        async def collect(_, events):
            async for event in events:
                if event.event_kind == "part_start" and isinstance(event.part, TextPart):
                    deltas.append(event.part.content)
                elif event.event_kind == "part_delta" and isinstance(event.delta, TextPartDelta):
                    deltas.append(event.delta.content_delta)

        result = Agent(self.model, instructions=INSTRUCTIONS, tools=tools).run_sync(
            question,
            model_settings={"thinking": "low"} if think else None,
            event_stream_handler=collect if stream else None,
            usage_limits=UsageLimits(request_limit=MAX_TURNS),
        )
        # Of a Responses item, it keeps the summary as content and the thought itself among the details.
        thoughts = [part for part in result.response.parts if part.part_kind == "thinking"]
        thought = "".join(part.content or "".join(part.provider_details["raw_content"]) for part in thoughts)
        return Reply(result.output, thought, result.response.usage.output_tokens, deltas)

    def extract(self, question, schema):
        return Agent(self.model, instructions=INSTRUCTIONS, output_type=schema).run_sync(question).output

    def is_too_long(self, error):
        return isinstance(error, ModelContextWindowExceededError)
