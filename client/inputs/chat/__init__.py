"""Chat prompts: from messages, through the model's chat template, to token ids."""

from client.inputs.chat.messages import Chat, Conversation
from client.inputs.chat.template import ChatTemplate
from client.inputs.chat.template_files import processors_template, read_template

__all__ = ["Chat", "ChatTemplate", "Conversation", "processors_template", "read_template"]
