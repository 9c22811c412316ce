"""The routes of PaddleHub Serving and of Paddle Serving's pipelines."""
