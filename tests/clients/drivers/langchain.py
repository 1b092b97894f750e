from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from langchain_core.exceptions import ContextOverflowError

from tests.clients.drivers import INSTRUCTIONS, MAX_TURNS, MODEL, THINKING, Reply

_THINK = {"openai": {"reasoning_effort": "low"}, "anthropic": {"thinking": THINKING}}


class LangChain:
    def __init__(self, provider, **settings):
        self.provider, self.settings = provider, settings

    def ask(self, question, tools=(), stream=False, think=False):
        model = self._model(**_THINK[self.provider] if think else {})
        agent = create_agent(model, tools, system_prompt=INSTRUCTIONS).with_config(recursion_limit=2 * MAX_TURNS)
        state, deltas = {"messages": [("user", question)]}, []
        if stream:
            for mode, event in agent.stream(state, stream_mode=["messages", "values"]):
                if mode == "values":
                    state = event
                elif event[0].type == "AIMessageChunk":
                    deltas.append(event[0].text)
        else:
            state = agent.invoke(state)
        message = state["messages"][-1]
        thought = "".join(map(_thought, (block for block in message.content_blocks if block["type"] == "reasoning")))
        return Reply(message.text, thought, (message.usage_metadata or {}).get("output_tokens"), deltas)

    def extract(self, question, schema):
        return self._model().with_structured_output(schema).invoke([("system", INSTRUCTIONS), ("user", question)])

    def is_too_long(self, error):
        return isinstance(error, ContextOverflowError)

    def _model(self, **settings):
        return init_chat_model(f"{self.provider}:{MODEL}", **self.settings, **settings)


def _thought(block):
    """Of a Responses item, LangChain shows the summary as reasoning, and the thought itself among the extras."""
    return block.get("reasoning") or "".join(part["text"] for part in block["extras"]["content"])
