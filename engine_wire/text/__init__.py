"""Text handling that must agree between processes: token bytes, the tokenizer and grammars."""
