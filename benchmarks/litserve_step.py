"""LitServe's step in `diamonds.py`. Its workers must be able to import the class."""

import litserve


class Step(litserve.LitAPI):
    def predict(self, request):
        return {"n": request["n"] + 1}
