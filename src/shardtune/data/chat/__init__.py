"""Conversations to tokens and labels, through the chat template."""
