"""A backup is a ZIP file of a part of the home, under the same paths, with a manifest."""

FORMAT = 1
MANIFEST = "backup.json"
FOLDERS = ("batches", "jobs", "uploads")  # beside `blobs`
