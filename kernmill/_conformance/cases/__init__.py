"""Arguments for the ops. A case makes several calls, which differ only in their dynamic sizes."""

from kernmill._conformance import families

globals().update(families.names(__name__))
CASES = [case for family in families.modules(__name__) for case in getattr(family, "CASES", ())]
BY_NAME = {str(case): case for case in CASES}
