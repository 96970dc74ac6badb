"""Calls to a chat model behind an OpenAI-compatible API, for a teacher or a judge."""
