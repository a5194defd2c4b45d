"""Shortens the lessons of a cascade's student, which no setting does.

It is also a plugin with an unused method, so that a config can bring it into other processes.
"""

from dataclasses import replace

from medpriv.methods import cascade
from medpriv.models.cascade import building
from medpriv.models.settings import TrainingSpec

METHOD = replace(cascade.METHOD, name="unused")
for name, lessons in list(vars(building).items()):
    if isinstance(lessons, TrainingSpec):
        setattr(building, name, lessons.model_copy(update={"steps": 2, "batch_size": 2}))
