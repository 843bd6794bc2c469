"""From a conversation to a prompt, and from a reply to its text, reasoning and tool calls."""
