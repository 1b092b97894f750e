"""Chat prompts: from messages, through the model's chat template, to token ids."""

from client.chat.messages import Chat, Conversation
from client.chat.template import ChatTemplate
from client.chat.template_files import processors_template, read_template

__all__ = ["Chat", "ChatTemplate", "Conversation", "processors_template", "read_template"]
