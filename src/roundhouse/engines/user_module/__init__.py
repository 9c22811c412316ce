"""Users' own code, in PaddleHub's form."""
