"""What a name has answered, and what people thought of it: to learn from, and to judge a split by."""
