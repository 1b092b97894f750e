"""Request validation: prompts, chats, images and grammars are checked and tokenized before the engine sees them."""
