"""A method of several stages, whose parts are loaded by name. It seeks the mean mask's size."""

from medpriv.rounds.method import Method, MethodConfig


class Config(MethodConfig):
    steps: int = 3


METHOD = Method(
    name="staged",
    parts={"request": "parts:Asked", "site": "parts:Site", "coordinator": "parts:Coordinator"},
    config=Config,
)
