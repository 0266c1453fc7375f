from insidellms_ray.audit.suites import SUITES, ChoiceItem, Suite

QUICK = SUITES["quick"]

__all__ = ["QUICK", "SUITES", "ChoiceItem", "Suite"]
