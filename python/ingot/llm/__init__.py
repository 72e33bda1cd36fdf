"""Text generation: tokenizers, chat templates and schemas, around an engine that works on tokens."""

from ingot.llm._completion import Completion
from ingot.llm._llm import LLM

__all__ = ["LLM", "Completion"]
