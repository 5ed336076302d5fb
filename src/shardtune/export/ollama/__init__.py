"""A Modelfile whose template gives Ollama the trained prompts."""
