"""Vision towers: from a picture to the rows that stand for it in a prompt."""
