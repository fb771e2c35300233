"""The models that the server was given: their names, their memory, and which are loaded."""
