"""The operations that models are written against, and a folder for each back end that runs them."""
