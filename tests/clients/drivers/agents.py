import asyncio

import agents
import openai

from tests.clients.drivers import INSTRUCTIONS, MAX_TURNS, MODEL, Reply, thought_in

_RUNNER = asyncio.Runner()  # the SDK shares one HTTP client among all runs, so they need one event loop


class Agents:
    def ask(self, question, tools=(), stream=False, think=False):
        settings = {"model_settings": agents.ModelSettings(reasoning={"effort": "low"})} if think else {}
        deltas = []
        result = _RUNNER.run(
            self._run(question, deltas if stream else None, tools=list(map(agents.function_tool, tools)), **settings)
        )
        last = result.raw_responses[-1]
        return Reply(result.final_output, thought_in(last.output), last.usage.output_tokens, deltas)

    def extract(self, question, schema):
        return _RUNNER.run(self._run(question, None, output_type=schema)).final_output

    def is_too_long(self, error):
        return isinstance(error, openai.BadRequestError) and error.code == "context_length_exceeded"

    async def _run(self, question, deltas, **settings):
        agent = agents.Agent("assistant", instructions=INSTRUCTIONS, model=MODEL, **settings)
        if deltas is None:
            return await agents.Runner.run(agent, question, max_turns=MAX_TURNS)
        result = agents.Runner.run_streamed(agent, question, max_turns=MAX_TURNS)
        async for event in result.stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                deltas.append(event.data.delta)
        return result
