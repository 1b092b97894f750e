"""Chat prompts: messages go through the model's chat template to token ids. Start at template.py."""

from .messages import Chat, Conversation
from .template import ChatTemplate
from .template_files import processors_template, read_template

__all__ = ["Chat", "ChatTemplate", "Conversation", "processors_template", "read_template"]
