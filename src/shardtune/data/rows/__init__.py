"""Rows to conversations: which column plays which part."""
