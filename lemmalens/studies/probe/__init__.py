"""`ll.probe`: what does this model do on this task, and how?"""

from lemmalens.studies.probe.pipeline import probe

__all__ = ["probe"]
