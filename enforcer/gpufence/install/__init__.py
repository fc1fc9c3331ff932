"""Puts gpufence onto a node, and takes it off again."""
