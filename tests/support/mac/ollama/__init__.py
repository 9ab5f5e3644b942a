"""A stand-in for Ollama 0.40 on a Mac. It runs no model, and advances the virtual clock instead of waiting."""


class ApiError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status
