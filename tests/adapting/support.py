from medpriv.models.cascade import building


def lessons_of(patch, steps, learning_rate):
    """Let a student learn something. Other tests give it only two steps."""
    own = {"steps": steps, "batch_size": 4, "learning_rate": learning_rate}
    patch.setattr(building, "FLAT_LESSONS", building.FLAT_LESSONS.model_copy(update=own))
