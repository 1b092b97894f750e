"""The APIs: OpenAI's completions, chat and Responses, and Anthropic's Messages.

Each has a folder. Its `request` parses a body in an input worker, and its `render` writes the response in the HTTP
process. Between them lie one `ChatRequest` and one kind of events.
"""
