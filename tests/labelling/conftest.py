from tests.labelling.support import model

__all__ = ["model"]
